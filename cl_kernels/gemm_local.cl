// The native family for GPUs with fast local memory: a work-group of H0 x V0 items computes as many tiles.
//
// For each chunk of K0 values of k the group copies both operands to local memory, k slowest, and every item
// multiplies from there. The next chunk is already on its way into registers, and goes to the other half of
// local memory, so a chunk costs one barrier. A tile is spread over the block in squares of 4 x 4, so that
// neighbouring items read neighbouring vectors.
//
//   M0, N0, K0                     multiples of 4, as LANES is
//   V0, H0                         as above
//   LHS_K_FASTEST, RHS_K_FASTEST   1: the operand's rows run along k
//   LHS_ALIGNED, RHS_ALIGNED       1: the operand's rows are whole vectors

#define ITEMS (V0 * H0)
#define BLOCK_ROWS (V0 * M0)
#define BLOCK_COLS (H0 * N0)

// An item's share of a chunk with this many lines, and the vectors from one k to the next in local memory.
// The extra vector keeps a transposing copy out of one bank.
#define SHARE(lines) (((lines) * K0 / 4 + ITEMS - 1) / ITEMS)
#define LOCAL_PITCH(lines) ((lines) / 4 + 1)

// Vector number `index` of a chunk starts at this element of this stored row.
INLINE uint2 locate(const uint index, const int lines, const bool k_fastest)
{
    const uint row_vectors = (k_fastest ? K0 : lines) / 4;
    return (uint2)(index % row_vectors * 4, index / row_vectors);
}

// Reads this item's share of the chunk at `p`, with zeros past the lines and values of k that are left.
INLINE void fetch(Sums *share, __global const Element *p, const uint pitch, const int lines, const bool k_fastest,
                  const bool aligned, const int lines_left, const int k_left, const uint item)
{
    const int rows = k_fastest ? MIN(lines_left, lines) : MIN(k_left, K0), cols = k_fastest ? k_left : lines_left;
    UNROLL for (int i = 0; i < SHARE(lines); i++) {
        const uint2 at = locate(item + i * ITEMS, lines, k_fastest);
        share[i] = 0;
        if ((int)at.y < rows && (int)at.x < cols) {
            __global const Element *vector = p + (size_t)at.y * pitch + at.x;
            LOAD_UP_TO(FORMAT, SUM, aligned, cols - (int)at.x, vector, share[i])
        }
    }
}

INLINE void deposit(__local Sums *chunk, const Sums *share, const int lines, const bool k_fastest, const uint item)
{
    UNROLL for (int i = 0; i < SHARE(lines); i++) {
        const uint2 at = locate(item + i * ITEMS, lines, k_fastest);
        if (lines * K0 / 4 % ITEMS && item + i * ITEMS >= lines * K0 / 4) continue;
        if (k_fastest) {
            SUM along_k[4];
            SCATTER(SUM, 4, share[i], along_k, 0);
            UNROLL for (int j = 0; j < 4; j++)
                ((__local SUM *)(chunk + (at.x + j) * LOCAL_PITCH(lines)))[at.y] = along_k[j];
        } else {
            chunk[at.y * LOCAL_PITCH(lines) + at.x / 4] = share[i];
        }
    }
}

__kernel __attribute__((reqd_work_group_size(H0, V0, 1)))
void gemm_local(__global const Element *restrict lhs, __global const Element *restrict rhs,
                EPILOGUE_PARAMETERS const Sizes sizes MARK_PARAMETER)
{
    __local Sums lhs_chunks[2][K0 * LOCAL_PITCH(BLOCK_ROWS)];
    __local Sums rhs_chunks[2][K0 * LOCAL_PITCH(BLOCK_COLS)];

    const uint x = get_local_id(0), y = get_local_id(1), z = get_global_id(2), item = y * H0 + x;
    const uint col = (get_global_id(0) - x) * N0, row = (get_global_id(1) - y) * M0;
    const size_t lhs_pitch = sizes.lhs_pitch, rhs_pitch = sizes.rhs_pitch;
    lhs += batch_index(&sizes, OF_LHS, z) * sizes.lhs_rows * lhs_pitch + row * (LHS_K_FASTEST ? lhs_pitch : 1);
    rhs += batch_index(&sizes, OF_RHS, z) * sizes.rhs_rows * rhs_pitch + col * (RHS_K_FASTEST ? rhs_pitch : 1);

    Sums sums[M0][ROW_VECTORS], lhs_share[SHARE(BLOCK_ROWS)], rhs_share[SHARE(BLOCK_COLS)];
    EACH_VECTOR(i, v) sums[i][v] = 0;
#if RUN
    DECLARE_TOTALS;
#endif
#define FETCH_BOTH(k_left) \
    fetch(lhs_share, lhs, sizes.lhs_pitch, BLOCK_ROWS, LHS_K_FASTEST, LHS_ALIGNED, sizes.m - row, k_left, item); \
    fetch(rhs_share, rhs, sizes.rhs_pitch, BLOCK_COLS, RHS_K_FASTEST, RHS_ALIGNED, sizes.n - col, k_left, item)

    FETCH_BOTH(sizes.k);
    NO_UNROLL for (int k_left = sizes.k, side = 0; k_left > 0; k_left -= K0, side ^= 1) {
        deposit(lhs_chunks[side], lhs_share, BLOCK_ROWS, LHS_K_FASTEST, item);
        deposit(rhs_chunks[side], rhs_share, BLOCK_COLS, RHS_K_FASTEST, item);
        barrier(CLK_LOCAL_MEM_FENCE);
        lhs += K0 * (LHS_K_FASTEST ? 1 : lhs_pitch);
        rhs += K0 * (RHS_K_FASTEST ? 1 : rhs_pitch);
        FETCH_BOTH(k_left - K0);

        UNROLL for (int j = 0; j < K0; j++) {
            __local const Sums *a_row = lhs_chunks[side] + j * LOCAL_PITCH(BLOCK_ROWS);
            __local const Sums *b_row = rhs_chunks[side] + j * LOCAL_PITCH(BLOCK_COLS);
            SUM a[M0];
            Sums b[ROW_VECTORS];
            UNROLL for (int i = 0; i < M0; i += 4) SCATTER(SUM, 4, a_row[i / 4 * V0 + y], a, i);
            UNROLL for (int v = 0; v < ROW_VECTORS; v++) b[v] = b_row[v * H0 + x];
            EACH_VECTOR(i, v) sums[i][v] += a[i] * b[v];
        }
#if RUN
        if ((uint)k_left / K0 % RUN == 0) END_RUNS(sums);
#endif
    }
#if RUN
    ADD_TOTALS(sums);
#endif

    NO_UNROLL for (int done = 0; done < M0; done++) {
        const uint out_row = row + (done / 4 * V0 + y) * 4 + done % 4;
        NO_UNROLL for (int v = 0; v < ROW_VECTORS && out_row < sizes.m; v++) {
            finish_vector(EPILOGUE_ARGUMENTS &sizes, z, out_row, col + (v * H0 + x) * 4, 0, sums[0][0]);
            MOVE_LEFT(sums[0]);
        }
        MOVE_ROWS_UP(sums);
    }
    END_KERNEL;
}
