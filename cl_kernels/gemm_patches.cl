// A product whose A is the patches of an image, which are read where they lie: a convolution.
//
// It is gemm.cl's "reshaped_rhs" with another way to find A's rows. The image is padded already, so an element
// of A is at a sum of strides: one for each axis that makes up a row's number, and one for each that makes up k.
// The innermost axis of k is a contiguous run, and is whole blocks of K0.
//
//   ROW_AXES, TAP_AXES   how many axes make up a row's number, and k without its run

typedef struct {
    uint size, stride;
} Axis;

typedef struct {
    Sizes product;
    uint offset, run;
    Axis rows[ROW_AXES], taps[TAP_AXES];  // innermost first
} PatchSizes;

#define DEFINE_FINDER(name, axes, count) \
    INLINE uint name(const PatchSizes *sizes, uint number) \
    { \
        uint offset = 0; \
        UNROLL for (int i = 0; i < count - 1; i++) { \
            offset += number % sizes->axes[i].size * sizes->axes[i].stride; \
            number /= sizes->axes[i].size; \
        } \
        return offset + number * sizes->axes[count - 1].stride; \
    }
DEFINE_FINDER(find_row, rows, ROW_AXES)
DEFINE_FINDER(find_tap, taps, TAP_AXES)

__kernel void gemm_patches(__global const uchar *restrict lhs, RHS_KERNEL_PARAMETER, EPILOGUE_PARAMETERS
                           const PatchSizes patches MARK_PARAMETER)
{
    const Sizes *sizes = &patches.product;
    const uint x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    if (x * N0 >= sizes->n || y * M0 >= sizes->m || z >= sizes->batch) LEAVE;

    const uint row = first_line(y * M0, M0, sizes->m, false), col = x * N0;
    const Place b_start = find_start(RHS_LAYOUT, batch_index(sizes, OF_RHS, z) * sizes->rhs_rows, col);
    RhsCursor b = RHS_ORIGIN + RHS_DISTANCE(b_start, sizes->rhs_pitch);
    const RhsDistance b_stride = RHS_DISTANCE(find_stride(RHS_LAYOUT), sizes->rhs_pitch);
    const RhsDistance b_step = RHS_DISTANCE(find_step(RHS_LAYOUT), sizes->rhs_pitch);
    uint starts[M0];
    UNROLL for (int i = 0; i < M0; i++)
        starts[i] = patches.offset + find_row(&patches, batch_index(sizes, OF_LHS, z) * sizes->m + row + i);

    Sums sums[M0][ROW_VECTORS];
    EACH_VECTOR(i, v) sums[i][v] = 0;
#if RUN
    DECLARE_TOTALS;
    uint done = 0;
#endif
    NO_UNROLL for (uint tap = 0; tap * patches.run < sizes->k; tap++) {
        LhsCursor a = lhs + (size_t)find_tap(&patches, tap) * sizeof(Element);
        NO_UNROLL for (uint blocks = patches.run / K0; blocks > 0; blocks--) {
            LhsCursor a_runs[M0];
            UNROLL for (int i = 0; i < M0; i++) a_runs[i] = a + (size_t)starts[i] * sizeof(Element);
            add_runs(sums, a_runs, rhs, b, b_stride);
            a += K0 * sizeof(Element);
            b += b_step;
#if RUN
            if (++done % RUN == 0) END_RUNS(sums);
#endif
        }
    }
#if RUN
    ADD_TOTALS(sums);
#endif
    finish_tile(EPILOGUE_ARGUMENTS sizes, z, row, col, y * M0, sizes->m, col, sums);
    END_KERNEL;
}
