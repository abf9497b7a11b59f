// Moves matrices bit for bit: into Arm's packed layout, or into their transposes.
//
// Work item (x, y, z) moves tile (y, x) of matrix z. A tile never spans two blocks of the layout,
// so its rows, or its columns, are evenly spaced runs in the destination.
//
//   BITS                   an unsigned type of the element's size
//   TILE_ROWS, TILE_COLS   powers of two up to 16
//   TRANSPOSE              1: a tile's columns are contiguous in the destination. 0: its rows are
//   SOURCE_ALIGNED         1: every row of a tile starts at a multiple of its size
//   DESTINATION_ALIGNED    likewise for the runs that are written
//
// With BLOCK undefined, the result is the transpose. Otherwise (see operands.cl):
//   BLOCK, K0, GROUP       lines and values of k in a block, and blocks side by side in a packed row
//   K_FASTEST, INTERLEAVE  the order within a group
//   K_FIRST                1: the source's row index is k, as in B

typedef struct {
    uint rows, cols, batch;
    uint padded_rows, padded_cols;   // the source with the zeros that the layout adds
    uint out_rows, out_pitch;
} Sizes;

#define RUNS (TRANSPOSE ? TILE_COLS : TILE_ROWS)
#if TRANSPOSE
#define RUN_LANES TILE_ROWS
#else
#define RUN_LANES TILE_COLS
#endif

#ifdef BLOCK
#define RUN_LENGTH (K_FASTEST ? K0 : BLOCK)
#define RUN_STRIDE(pitch) (INTERLEAVE ? RUN_LENGTH * GROUP : RUN_LENGTH)

INLINE size_t destination(const uint pitch, const uint row, const uint col)
{
    const uint line = K_FIRST ? col : row, k = K_FIRST ? row : col;
    const uint run = K_FASTEST ? line % BLOCK : k % K0, within_run = K_FASTEST ? k % K0 : line % BLOCK;
    const uint block_start = line / BLOCK % GROUP * (INTERLEAVE ? RUN_LENGTH : BLOCK * K0);
    const uint within_row = k / K0 * (BLOCK * K0 * GROUP) + block_start + run * RUN_STRIDE(pitch) + within_run;
    return (size_t)(line / (BLOCK * GROUP)) * pitch + within_row;
}
#define PADS true
#else
#define RUN_STRIDE(pitch) (size_t)(pitch)

INLINE size_t destination(const uint pitch, const uint row, const uint col)
{
    return (size_t)col * pitch + row;
}
#define PADS false
#endif

// A tile that reaches past the source. Inlined, it would double PoCL's time to build.
APART_ON_CPUS void move_edge(__global const BITS *source, __global BITS *out, const uint row, const uint col,
                             const uint rows, const uint cols, const uint out_pitch)
{
    NO_UNROLL for (uint i = 0; i < TILE_ROWS; i++) {
        NO_UNROLL for (uint j = 0; j < TILE_COLS; j++) {
            const bool inside = row + i < rows && col + j < cols;
            if (inside || PADS)
                out[(TRANSPOSE ? j : i) * RUN_STRIDE(out_pitch) + (TRANSPOSE ? i : j)] = inside ? source[(size_t)i * cols + j] : 0;
        }
    }
}

__kernel void rearrange(__global const BITS *restrict source, __global BITS *restrict out, const Sizes sizes MARK_PARAMETER)
{
    const uint col = get_global_id(0) * TILE_COLS, row = get_global_id(1) * TILE_ROWS, z = get_global_id(2);
    if (col >= sizes.padded_cols || row >= sizes.padded_rows || z >= sizes.batch) LEAVE;
    source += ((size_t)z * sizes.rows + row) * sizes.cols + col;
    out += (size_t)z * sizes.out_rows * sizes.out_pitch + destination(sizes.out_pitch, row, col);

    if (row + TILE_ROWS > sizes.rows || col + TILE_COLS > sizes.cols) {
        move_edge(source, out, row, col, sizes.rows, sizes.cols, sizes.out_pitch);
        LEAVE;
    }

    BITS tile[TILE_ROWS][TILE_COLS];
    UNROLL for (int i = 0; i < TILE_ROWS; i++, source += sizes.cols)
        SCATTER(BITS, TILE_COLS, READ(BITS, TILE_COLS, SOURCE_ALIGNED, source), tile[i], 0);
    UNROLL for (int j = 0; j < RUNS; j++, out += RUN_STRIDE(sizes.out_pitch)) {
        BITS run[RUN_LANES];
        UNROLL for (int i = 0; i < RUN_LANES; i++) run[i] = tile[TRANSPOSE ? i : j][TRANSPOSE ? j : i];
        WRITE(BITS, RUN_LANES, DESTINATION_ALIGNED, GATHER(BITS, RUN_LANES, run, 0), out);
    }
    END_KERNEL;
}
