// The native family for CPUs: one work item computes up to V0 x H0 tiles, and walks k in chunks of K0.
//
// A tile that walks all of k down a row-major B takes one cache line from every page, and no prefetcher
// follows that. Here each chunk of both operands is first read along its rows into local memory, which on
// a CPU is ordinary memory that stays in the core's cache, and is widened to the type of the sums on the way.
//
//              H0 tiles of N0              rhs_chunk[h][j]  row j of the chunk under tile column h
//            +-----+-----+-----+           lhs_chunk[i][j]  row i of the block
//   V0 tiles |     |     |     |           sums[i]          row i of the block, between chunks
//   of M0    +-----+-----+-----+
//
//   M0, N0, K0, V0, H0               as above
//   LHS_K_FASTEST, RHS_K_FASTEST     1: the operand's rows run along k

#define BLOCK_ROWS (V0 * M0)
#define CHUNK_VECTORS ((K0 + LANES - 1) / LANES)
#define CACHE_LINE 64
#define LHS(i, j) ((__local SUM *)lhs_chunk[i])[j]

// The first `count` elements at `p`, and zeros after them.
INLINE Sums read_up_to(__global const Element *p, const int count)
{
    if (count >= LANES) return LOAD(FORMAT, SUM, LANES, 0, p);
    SUM some[LANES];
    NO_UNROLL for (int i = 0; i < LANES; i++) some[i] = i < count ? LOAD(FORMAT, SUM, 1, 0, p + i) : 0;
    return GATHER(SUM, LANES, some, 0);
}

INLINE void copy_lhs(__local Sums chunk[BLOCK_ROWS][CHUNK_VECTORS], __global const Element *p, const size_t pitch,
                     const int rows, const int depth)
{
#if LHS_K_FASTEST
    for (int i = 0; i < rows; i++)
        NO_UNROLL for (int j = 0; j < depth; j += LANES) chunk[i][j / LANES] = read_up_to(p + i * pitch + j, depth - j);
#else
    for (int j = 0; j < depth; j++) {
        NO_UNROLL for (int i = 0; i < rows; i += LANES) {
            SUM column[LANES];
            SCATTER(SUM, LANES, read_up_to(p + j * pitch + i, rows - i), column, 0);
            UNROLL for (int lane = 0; lane < LANES; lane++)
                if (i + lane < BLOCK_ROWS) ((__local SUM *)chunk[i + lane])[j] = column[lane];
        }
    }
#endif
    for (int i = rows; i % M0; i++)
        NO_UNROLL for (int j = 0; j < CHUNK_VECTORS; j++) chunk[i][j] = 0;
}

// One row more than K0 keeps the tile columns from falling into the same cache sets.
INLINE void copy_rhs(__local Sums chunk[H0][K0 + 1][ROW_VECTORS], __global const Element *p, const size_t pitch,
                     const int cols, const int depth)
{
#if RHS_K_FASTEST
    for (int col = 0; col < cols || col % N0; col++) {
        NO_UNROLL for (int j = 0; j < depth; j += LANES) {
            SUM line[LANES];
            SCATTER(SUM, LANES, read_up_to(p + col * pitch + j, col < cols ? depth - j : 0), line, 0);
            UNROLL for (int lane = 0; lane < LANES; lane++)
                if (K0 % LANES == 0 || j + lane < K0)
                    ((__local SUM *)chunk[col / N0][j + lane])[col % N0] = line[lane];
        }
    }
#else
    const int whole = cols / N0, rest = cols % N0;
    for (int j = 0; j < depth; j++, p += pitch) {
        NO_UNROLL for (int h = 0; h < whole; h++)
            UNROLL for (int v = 0; v < ROW_VECTORS; v++) chunk[h][j][v] = read_up_to(p + h * N0 + v * LANES, LANES);
        if (rest) {
            UNROLL for (int v = 0; v < ROW_VECTORS; v++)
                chunk[whole][j][v] = read_up_to(p + whole * N0 + v * LANES, rest - v * LANES);
        }
    }
#endif
}

// Each tile asks for its share of the next chunk of B, so that memory and arithmetic overlap.
INLINE void prefetch_rhs(__global const Element *chunk, const size_t pitch, const int rows, const int y,
                         const int h)
{
#if !RHS_K_FASTEST
    for (int j = K0 + y; j < 2 * K0; j += (rows + M0 - 1) / M0)
        UNROLL for (int col = 0; col < N0; col += CACHE_LINE / sizeof(Element))
            REQUEST_LINE(chunk + j * pitch + h * N0 + col);
#endif
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void gemm_blocked(__global const Element *restrict lhs, __global const Element *restrict rhs,
                  EPILOGUE_PARAMETERS const Sizes sizes MARK_PARAMETER)
{
    __local Sums lhs_chunk[BLOCK_ROWS][CHUNK_VECTORS];
    __local Sums rhs_chunk[H0][K0 + 1][ROW_VECTORS];
    __local Sums sums[V0][H0][M0][ROW_VECTORS];
#if RUN
    Sums totals[V0][H0][M0][ROW_VECTORS];
#endif

    // The items share the columns evenly. There are enough of them that none gets more than H0 tiles.
    const uint width = ((sizes.n - 1) / N0 / get_global_size(0) + 1) * N0;
    const uint col = get_global_id(0) * width, z = get_global_id(2);
    const Share share = FIND_SHARE(&sizes, z, get_global_id(1), BLOCK_ROWS);
    const uint row = share.row, matrix = batch_index(&sizes, OF_RHS, z) + share.group;
    if (col >= sizes.n || row >= sizes.m) LEAVE;
    const int rows = MIN(share.end_row - row, (uint)BLOCK_ROWS), cols = MIN(sizes.n - col, width);
    const size_t lhs_pitch = sizes.lhs_pitch, rhs_pitch = sizes.rhs_pitch;
    lhs += (size_t)batch_index(&sizes, OF_LHS, z) * sizes.lhs_rows * lhs_pitch + row * (LHS_K_FASTEST ? lhs_pitch : 1);
    rhs += (size_t)matrix * sizes.rhs_rows * rhs_pitch + col * (RHS_K_FASTEST ? rhs_pitch : 1);

    // An empty sum takes one pass, for its zeros. Only groups make one, and the loop is faster if it knows that.
    const uint k_begin = K_GROUPS ? share.k_begin : 0;
    for (uint k = k_begin; k < share.k_end || (M_GROUPS + K_GROUPS && k == k_begin); k += K0) {
        const int depth = MIN(share.k_end - k, (uint)K0);
        copy_lhs(lhs_chunk, lhs + k * (LHS_K_FASTEST ? 1 : lhs_pitch), lhs_pitch, rows, depth);
        __global const Element *const rhs_rows = rhs + k * (RHS_K_FASTEST ? 1 : rhs_pitch);
        // Under a single row of tiles each element of B is used once, and a copy would gain nothing.
        const int direct_cols = V0 == 1 && !RHS_K_FASTEST ? cols / N0 * N0 : 0;
        copy_rhs(rhs_chunk, rhs_rows + direct_cols, rhs_pitch, cols - direct_cols, depth);

        for (int y = 0; y * M0 < rows; y++) {
            for (int h = 0; h * N0 < cols; h++) {
                Sums tile[M0][ROW_VECTORS];
                EACH_VECTOR(i, v) tile[i][v] = 0;
                if (h * N0 < direct_cols) {
                    __global const Element *p = rhs_rows + h * N0;
                    // Unrolled, this reads B from memory up to 1.4 times as fast.
                    _Pragma("unroll 8") for (int j = 0; j < depth; j++, p += rhs_pitch)
                        EACH_VECTOR(i, v) tile[i][v] += LHS(i, j) * LOAD(FORMAT, SUM, LANES, 0, p + v * LANES);
                } else {
                    if (k + 2 * K0 <= share.k_end) prefetch_rhs(rhs_rows, rhs_pitch, rows, y, h);
                    _Pragma("unroll 4") for (int j = 0; j < depth; j++)
                        EACH_VECTOR(i, v) tile[i][v] += LHS(y * M0 + i, j) * rhs_chunk[h - direct_cols / N0][j][v];
                }
                if (k > k_begin) EACH_VECTOR(i, v) tile[i][v] += sums[y][h][i][v];
                EACH_VECTOR(i, v) sums[y][h][i][v] = tile[i][v];
#if RUN
                if (k == k_begin) EACH_VECTOR(i, v) totals[y][h][i][v] = 0;
                if (share.k_end - k <= K0) EACH_VECTOR(i, v) sums[y][h][i][v] += totals[y][h][i][v];
                else if (k / K0 % RUN == RUN - 1) EACH_VECTOR(i, v) END_RUN(Sums, totals[y][h][i][v], sums[y][h][i][v]);
#endif
            }
        }
    }

    for (int i = 0; i < rows; i++) {
        NO_UNROLL for (int v = 0; v * LANES < cols; v++) {
            finish_vector(EPILOGUE_ARGUMENTS &sizes, z, row + i, col + v * LANES, 0,
                          sums[i / M0][v / ROW_VECTORS][i % M0][v % ROW_VECTORS]);
        }
    }
    END_KERNEL;
}
