// The native family for CPUs: one work item computes up to V0 x H0 tiles, and walks k in chunks of K0.
//
// A tile that walks all of k down a row-major B takes one cache line from every page, and no prefetcher
// follows that. Here B is taken a chunk of rows at a time, and the next chunk is asked for meanwhile. Both operands
// go into local memory, which on a CPU is ordinary memory that stays in the core's cache, in the type of the sums.
//
//              H0 tiles of N0              panel[j]         row j of the chunk under the current tile column
//            +-----+-----+-----+           lhs_chunk[i][j]  row i of the block
//   V0 tiles |     |     |     |           sums[h][y]       a tile, between chunks
//   of M0    +-----+-----+-----+
//
//   M0, N0, K0, V0, H0               as above
//   LHS_K_FASTEST, RHS_K_FASTEST     1: the operand's rows run along k

#define BLOCK_ROWS (V0 * M0)
#define CHUNK_VECTORS ((K0 + LANES - 1) / LANES)
#define CACHE_LINE 64
#define PANEL_LINES (int)((N0 * sizeof(Element) + CACHE_LINE - 1) / CACHE_LINE)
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

INLINE void copy_rhs(__local Sums panel[K0][ROW_VECTORS], __global const Element *p, const size_t pitch, const int cols,
                     const int depth)
{
#if RHS_K_FASTEST
    for (int col = 0; col < N0; col++) {
        NO_UNROLL for (int j = 0; j < depth; j += LANES) {
            SUM line[LANES];
            SCATTER(SUM, LANES, read_up_to(p + col * pitch + j, col < cols ? depth - j : 0), line, 0);
            UNROLL for (int lane = 0; lane < LANES; lane++)
                if (K0 % LANES == 0 || j + lane < K0) ((__local SUM *)panel[j + lane])[col] = line[lane];
        }
    }
#else
    for (int j = 0; j < depth; j++, p += pitch)
        NO_UNROLL for (int v = 0; v < ROW_VECTORS; v++) panel[j][v] = read_up_to(p + v * LANES, cols - v * LANES);
#endif
}

// Walks along the rows of the next chunk of B, evenly over the steps of this one's tiles, so that memory and
// arithmetic overlap. Requests that came all at once would stall the core.
typedef struct {
    __global const char *next, *row_end;
    size_t pitch, length;  // in bytes
} Lookahead;

INLINE void look_ahead(Lookahead *ahead, const int lines)
{
    NO_UNROLL for (int i = 0; i < lines; i++) {
        REQUEST_LINE_INTO_L1(ahead->next);
        if (RARELY((ahead->next += CACHE_LINE) >= ahead->row_end)) ahead->next = (ahead->row_end += ahead->pitch) - ahead->length;
    }
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void gemm_blocked(__global const Element *restrict lhs, __global const Element *restrict rhs,
                  EPILOGUE_PARAMETERS const Sizes sizes MARK_PARAMETER)
{
    __local Sums lhs_chunk[BLOCK_ROWS][CHUNK_VECTORS];
    __local Sums panel[K0][ROW_VECTORS];
    __local Sums sums[H0][V0][M0][ROW_VECTORS];
#if RUN
    Sums totals[H0][V0][M0][ROW_VECTORS];
#endif

    // The items share the columns evenly, and the rows unless groups decide. None gets more than V0 x H0 tiles.
    const uint height = M_GROUPS ? BLOCK_ROWS : EVEN_PART(sizes.m, M0, 1);
    const uint width = EVEN_PART(sizes.n, N0, 0);
    const uint col = get_global_id(0) * width, z = get_global_id(2);
    const Share share = FIND_SHARE(&sizes, z, get_global_id(1), height);
    const uint row = share.row, matrix = batch_index(&sizes, OF_RHS, z) + share.group;
    if (col >= sizes.n || row >= sizes.m) LEAVE;
    const int rows = MIN(share.end_row - row, height), cols = MIN(sizes.n - col, width);
    const int tiles_down = (rows + M0 - 1) / M0;
    const size_t lhs_pitch = sizes.lhs_pitch, rhs_pitch = sizes.rhs_pitch;
    lhs += (size_t)batch_index(&sizes, OF_LHS, z) * sizes.lhs_rows * lhs_pitch + row * (LHS_K_FASTEST ? lhs_pitch : 1);
    rhs += (size_t)matrix * sizes.rhs_rows * rhs_pitch + col * (RHS_K_FASTEST ? rhs_pitch : 1);

    // An empty sum takes one pass, for its zeros. Only groups make one, and the loop is faster if it knows that.
    const uint k_begin = K_GROUPS ? share.k_begin : 0;
    for (uint k = k_begin; k < share.k_end || (M_GROUPS + K_GROUPS && k == k_begin); k += K0) {
        const int depth = MIN(share.k_end - k, (uint)K0);
        copy_lhs(lhs_chunk, lhs + k * (LHS_K_FASTEST ? 1 : lhs_pitch), lhs_pitch, rows, depth);
        __global const Element *const next = rhs + (k + K0) * rhs_pitch;
        Lookahead ahead = {(__global const char *)next, (__global const char *)(next + cols), rhs_pitch * sizeof(Element), cols * sizeof(Element)};

        for (int h = 0; h * N0 < cols; h++) {
            __global const Element *const corner = rhs + (RHS_K_FASTEST ? h * N0 * rhs_pitch + k : k * rhs_pitch + h * N0);
            // The first tile fills a whole panel as it reads B, so that the copy takes no time of its own.
            const bool is_whole = !RHS_K_FASTEST && (h + 1) * N0 <= cols;
            if (!is_whole) copy_rhs(panel, corner, rhs_pitch, cols - h * N0, depth);

            for (int y = 0; y < tiles_down; y++) {
                // For a single row, the CPU's own prefetcher does better.
                const int lines = RHS_K_FASTEST || M0 == 1 || y >= PANEL_LINES ? 0 : (PANEL_LINES - 1 - y) / tiles_down + 1;
                Sums tile[M0][ROW_VECTORS];
                EACH_VECTOR(i, v) tile[i][v] = 0;
                __global const Element *p = corner;
                if (is_whole && y == 0) {
#if M0 == 1  // which then reads B from memory up to 1.4 times as fast
                    _Pragma("unroll 8")
#else
                    NO_UNROLL
#endif
                    for (int j = 0; j < depth; j++, p += rhs_pitch) {
                        look_ahead(&ahead, lines);
                        UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
                            const Sums b = LOAD(FORMAT, SUM, LANES, 0, p + v * LANES);
                            if (V0 > 1) panel[j][v] = b;
                            UNROLL for (int i = 0; i < M0; i++) tile[i][v] += LHS(i, j) * b;
                        }
                    }
                } else {
                    NO_UNROLL for (int j = 0; j < depth; j++) {
                        look_ahead(&ahead, lines);
                        EACH_VECTOR(i, v) tile[i][v] += LHS(y * M0 + i, j) * panel[j][v];
                    }
                }
                if (k > k_begin) EACH_VECTOR(i, v) tile[i][v] += sums[h][y][i][v];
                EACH_VECTOR(i, v) sums[h][y][i][v] = tile[i][v];
#if RUN
                if (k == k_begin) EACH_VECTOR(i, v) totals[h][y][i][v] = 0;
                if (share.k_end - k <= K0) EACH_VECTOR(i, v) sums[h][y][i][v] += totals[h][y][i][v];
                else if (k / K0 % RUN == RUN - 1) EACH_VECTOR(i, v) END_RUN(Sums, totals[h][y][i][v], sums[h][y][i][v]);
#endif
            }
        }
    }

    for (int i = 0; i < rows; i++) {
        NO_UNROLL for (int v = 0; v * LANES < cols; v++) {
            finish_vector(EPILOGUE_ARGUMENTS &sizes, z, row + i, col + v * LANES, 0,
                          sums[v / ROW_VECTORS][i / M0][i % M0][v % ROW_VECTORS]);
        }
    }
    END_KERNEL;
}
