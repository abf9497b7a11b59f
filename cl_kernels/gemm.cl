// Arm's three GEMM families. They differ only in which operands are packed (see operands.cl):
//
//   gemm_native         neither; any of the four transposes is read in place
//   gemm_reshaped_rhs   B
//   gemm_reshaped       both
//
// Work item (x, y, z) holds tile (y, x) of matrix z in registers, walks k, and applies the epilogue.
// No operand goes through local memory: on Mali, that is main memory.
//
//   KERNEL_NAME   one of the above
//   K_LEFTOVER    1: K0 may not divide the length of a sum
//   CARRY         1: k is too long for one launch, and the sums wait in `carry` between launches. It needs a RUN
//   SPLITS        above 1: few rows would not fill a GPU, so this many items along y share a tile. They take
//                 blocks of k in turn, and their sums meet once, in a fixed order. A work-group has 64 items
//   PREFETCH      1: a CPU has few rows, so it would wait for each panel of packed B

#define HALF_BLOCK_BYTES (K0 * N0 / 2 * (int)sizeof(Element))

#if SPLITS > 1
__attribute__((reqd_work_group_size(64 / SPLITS, SPLITS, 1)))
#endif
__kernel void KERNEL_NAME(__global const uchar *restrict lhs, RHS_KERNEL_PARAMETER, EPILOGUE_PARAMETERS
                          __global Sums *restrict carry, const Sizes sizes MARK_PARAMETER)
{
    const uint x = get_global_id(0), y = get_global_id(1) / SPLITS, z = get_global_id(2);
    const uint tiles_across = (sizes.n + N0 - 1) / N0, tiles_down = count_tiles(&sizes, M0);
    // With SPLITS none leaves before the barrier, not even a whole group: PoCL then gets the sums wrong.
    if (SPLITS == 1 && (x >= tiles_across || y >= tiles_down || z >= sizes.batch)) LEAVE;
    const Share share = FIND_SHARE(&sizes, z, y, M0);
    if (SPLITS == 1 && M_GROUPS && share.row >= sizes.m) LEAVE;

    const uint row = first_line(share.row, M0, sizes.m, LHS_GROUP);
    const uint col = first_line((SPLITS > 1 ? MIN(x, tiles_across - 1) : x) * N0, N0, sizes.n, RHS_GROUP);
    const Place a_start = find_start(LHS_LAYOUT, batch_index(&sizes, OF_LHS, z) * sizes.lhs_rows, row);
    const Place b_start = find_start(RHS_LAYOUT, (batch_index(&sizes, OF_RHS, z) + share.group) * sizes.rhs_rows, col);
    LhsCursor a = lhs + bytes_to(a_start, sizes.lhs_pitch);
    RhsCursor b = RHS_ORIGIN + RHS_DISTANCE(b_start, sizes.rhs_pitch);
    const size_t a_stride = bytes_to(find_stride(LHS_LAYOUT), sizes.lhs_pitch);
    const size_t a_step = bytes_to(find_step(LHS_LAYOUT), sizes.lhs_pitch);
    const RhsDistance b_stride = RHS_DISTANCE(find_stride(RHS_LAYOUT), sizes.rhs_pitch);
    const RhsDistance b_step = RHS_DISTANCE(find_step(RHS_LAYOUT), sizes.rhs_pitch);

    Sums sums[M0][ROW_VECTORS];
    EACH_VECTOR(i, v) sums[i][v] = 0;
#if RUN
    DECLARE_TOTALS;
#endif
#if CARRY
    carry += (((size_t)z * tiles_down + y) * tiles_across + x) * (M0 * ROW_VECTORS);
    if (sizes.k_begin > 0) EACH_VECTOR(i, v) totals[i][v] = carry[i * ROW_VECTORS + v];
#endif
#if K_GROUPS  // which start anywhere in a block, so their operands are plain buffers
    a += share.k_begin * (LHS_K_FASTEST ? sizeof(Element) : a_stride);
    b += share.k_begin * (RHS_K_FASTEST ? sizeof(Element) : b_stride);
#elif CARRY
    a += a_step * (sizes.k_begin / K0);
    b += b_step * (int)(sizes.k_begin / K0);
#endif

    const uint split = get_global_id(1) % SPLITS, whole_blocks = (share.k_end - share.k_begin) / K0;
    a += a_step * split;
    b += b_step * (int)split;

#if DOT_PRODUCTS
    RhsVector dots[M0][N0];
    UNROLL for (int i = 0; i < M0 * N0; i++) dots[i / N0][i % N0] = 0;
#endif
    NO_UNROLL for (uint blocks = (whole_blocks + SPLITS - 1 - split) / SPLITS; blocks > 0; blocks--) {
#if DOT_PRODUCTS
        add_dot_products(dots, BLOCK_ARGUMENTS);
#else
        add_outer_products(sums, BLOCK_ARGUMENTS);
#endif
#if PREFETCH  // even and odd tiles each ask for half of the next panel, so that memory and arithmetic overlap
        UNROLL for (int byte = 0; byte < HALF_BLOCK_BYTES; byte += 64)
            REQUEST_LINE(b + sizes.rhs_pitch * sizeof(Element) + y % 2 * HALF_BLOCK_BYTES + byte);
#endif
        a += a_step * SPLITS;
        b += b_step * SPLITS;
#if RUN
        if (blocks % RUN == 0) {
#if DOT_PRODUCTS
            collect_dot_products(sums, dots);
            UNROLL for (int i = 0; i < M0 * N0; i++) dots[i / N0][i % N0] = 0;
#endif
            END_RUNS(sums);
        }
#endif
    }
#if DOT_PRODUCTS
    collect_dot_products(sums, dots);
#endif
#if K_LEFTOVER
    if (split == whole_blocks % SPLITS) add_leftover(sums, BLOCK_ARGUMENTS, (share.k_end - share.k_begin) % K0);
#endif
#if RUN
    ADD_TOTALS(sums);
#endif

#if SPLITS > 1
    __local Sums parts[SPLITS][64 / SPLITS][M0][ROW_VECTORS];
    EACH_VECTOR(i, v) parts[split][get_local_id(0)][i][v] = sums[i][v];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (split > 0 || x >= tiles_across) LEAVE;
    NO_UNROLL for (int other = 1; other < SPLITS; other++) EACH_VECTOR(i, v) sums[i][v] += parts[other][get_local_id(0)][i][v];
#endif

#if CARRY
    if (sizes.k_end < sizes.k) {
        EACH_VECTOR(i, v) carry[i * ROW_VECTORS + v] = sums[i][v];
        LEAVE;
    }
#endif
    finish_tile(EPILOGUE_ARGUMENTS &sizes, z, row, col, share.row, share.end_row, x * N0, sums);
    END_KERNEL;
}
