// int8 rows by int8 or int4 weights, on a CPU's dot product of four bytes. Both are stored along k.
//
// A work item computes V0 x H0 tiles, and walks k in chunks of K0. It turns a chunk of B into words of four
// values, with neighbouring columns side by side. A's words are broadcast from where they lie.
//
//   SPAN       values of k that share both operands' scales, and are summed as integers. It divides k and K0

#define BLOCK_ROWS (V0 * M0)
#define BIAS (BYTE_DOT == VNNI || BYTE_DOT == AVX2 ? 0x80808080 : 0)  // x86 wants one operand unsigned

// Four nibbles, from the low half of each word, as bytes with their signs.
INLINE Quads spread(Quads x)
{
    x = (x & 0xff) | (x & 0xff00) << 8;
    x = (x | x << 4) & 0x0f0f0f0f;
    return ((x ^ 0x08080808) + 0x78787878) ^ (int)0x80808080;
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void quantized_bytes(OPERAND_PARAMETERS(LHS, lhs), OPERAND_PARAMETERS(RHS, rhs), EPILOGUE_PARAMETERS
                     const Sizes sizes MARK_PARAMETER)
{
    __local Quads chunk[H0][K0 / 4][ROW_VECTORS], starts[H0][K0 / SPAN][ROW_VECTORS];
    __local Floats scales[H0][K0 / SPAN][ROW_VECTORS], offsets[H0][K0 / SPAN][ROW_VECTORS];
    __local Sums sums[BLOCK_ROWS][H0 * ROW_VECTORS];

    const uint z = get_global_id(2), height = EVEN_PART(sizes.m, M0, 1);
    const uint width = EVEN_PART(sizes.n, N0, 0);
    const uint row = get_global_id(1) * height, col = get_global_id(0) * width;
    const uint lhs_matrix = batch_index(&sizes, OF_LHS, z), rhs_matrix = batch_index(&sizes, OF_RHS, z);
    if (row >= sizes.m || col >= sizes.n) LEAVE;
    const int rows = MIN(sizes.m - row, height), cols = MIN(sizes.n - col, width);

    for (uint k = 0; k < sizes.k; k += K0) {
        const int depth = MIN(sizes.k - k, (uint)K0);
        for (int h = 0; h * N0 < cols; h++) {
            NO_UNROLL for (int c = 0; c < N0; c++) {  // 4-bit words take the first of their two places
                const uint2 line = rhs_line(&sizes, rhs_matrix, col + MIN(h * N0 + c, cols - 1));
                __global const uchar *values = rhs + line.x + (size_t)k * RHS_BITS / 8;
                REQUEST_LINE(values + K0 * RHS_BITS / 8);
                for (int j = 0; j < depth / 4; j += 8 / RHS_BITS)
                    ((__local int *)chunk[h][j])[c] = WORD_AT(values + j * RHS_BITS / 2);
                for (int s = 0; RHS_SCALES && s < depth / SPAN; s++) {
                    const float scale = ((__local float *)scales[h][s])[c] = rhs_entry(rhs_scales, line, k + s * SPAN);
                    if (RHS_SCALES == 2)
                        ((__local float *)offsets[h][s])[c] = rhs_entry(rhs_offsets, line, k + s * SPAN) * (RHS_SHIFTS_FIRST ? scale : 1);
                }
            }
            NO_UNROLL for (int s = 0; s < depth / SPAN; s++) UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
                Quads excess = 0;
                NO_UNROLL for (int j = s * SPAN / 4; j < (s + 1) * SPAN / 4; j += 2) {
                    if (RHS_BITS == 4) chunk[h][j + 1][v] = spread(chunk[h][j][v] >> 16), chunk[h][j][v] = spread(chunk[h][j][v]);
                    if (BIAS) excess = add_dots(add_dots(excess, (int)BIAS, chunk[h][j][v]), (int)BIAS, chunk[h][j + 1][v]);
                }
                starts[h][s][v] = -excess;
            }
        }

        for (int y = 0; y < rows; y += M0) {
            int words[M0][K0 / 4];
            float row_scales[M0][K0 / SPAN], row_sums[M0][K0 / SPAN];
            NO_UNROLL for (int i = 0; i < M0; i++) {
                const uint2 line = lhs_line(&sizes, lhs_matrix, row + MIN(y + i, rows - 1));
                __global const uchar *values = lhs + line.x + k;
                NO_UNROLL for (int s = 0; s < depth / SPAN; s++, values += SPAN) {
                    int total = 0;
                    UNROLL for (int j = 0; j < SPAN / 4; j++) words[i][s * SPAN / 4 + j] = WORD_AT(values + 4 * j) ^ BIAS;
                    UNROLL for (int j = 0; j < SPAN * (RHS_SCALES == 2); j++) total += (char)values[j];
                    row_scales[i][s] = LHS_SCALES ? lhs_entry(lhs_scales, line, k + s * SPAN) : 1;
                    row_sums[i][s] = total * row_scales[i][s];
                }
            }
            for (int h = 0; h * N0 < cols; h++) {
                Sums tile[M0][ROW_VECTORS];
                EACH_VECTOR(i, v) tile[i][v] = 0;
                NO_UNROLL for (int s = 0; s < depth / SPAN; s++) {
                    Quads dots[M0][ROW_VECTORS];
                    EACH_VECTOR(i, v) dots[i][v] = starts[h][s][v];
                    _Pragma("unroll 8") for (int j = 0; j < SPAN / 4; j++)
                        EACH_VECTOR(i, v) dots[i][v] = add_dots(dots[i][v], words[i][s * SPAN / 4 + j], chunk[h][s * SPAN / 4 + j][v]);
                    EACH_VECTOR(i, v) {
#if INTEGER_SUMS
                        tile[i][v] += dots[i][v];
#else
                        tile[i][v] += CONVERT(float, WIDTH, dots[i][v]) * (RHS_SCALES ? scales[h][s][v] * row_scales[i][s] : row_scales[i][s]);
                        if (RHS_SCALES == 2) tile[i][v] += offsets[h][s][v] * row_sums[i][s];
#endif
                    }
                }
                EACH_VECTOR(i, v) {
                    Sums sum = k ? sums[y + i][h * ROW_VECTORS + v] : 0;
                    ADD_TO(LANES, sum, tile[i][v]);
                    sums[y + i][h * ROW_VECTORS + v] = sum;
                }
            }
        }
    }

    for (int i = 0; i < rows; i++) {
        NO_UNROLL for (int v = 0; v * LANES < cols; v++)
            finish_vector(EPILOGUE_ARGUMENTS &sizes, z, row + i, col + v * LANES, 0, sums[i][v]);
    }
    END_KERNEL;
}
