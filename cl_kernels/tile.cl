// Adds one block of k to an M0 x N0 tile of sums that is held in registers.
//
//   M0, N0, K0     rows and columns of the tile, and values of k in a block
//   DOT_PRODUCTS   1: both operands run along k, and each sum is kept as a vector of partial sums
//
// Sums are written `sum += a * b`. Compilers contract that to one fma where the hardware has one,
// whereas fma() would be emulated where it has not (Midgard, older CPUs).

#define ROW_VECTORS (N0 / LANES)

typedef LANES_OF(SUM, LANES) SumLanes;
typedef LANES_OF(SUM, LHS_LANES) LhsLanes;
typedef LANES_OF(SUM, RHS_LANES) RhsLanes;

// The runs of the current block.
typedef struct {
    LhsCursor lhs;
    size_t lhs_stride;
    RhsCursor rhs;
    RhsDistance rhs_stride;
} Block;

#define FIND_RUNS(block) \
    LhsCursor lhs_run[LHS_RUNS]; \
    RhsCursor rhs_run[RHS_RUNS]; \
    UNROLL for (int i = 0; i < LHS_RUNS; i++) lhs_run[i] = i ? lhs_run[i - 1] + block.lhs_stride : block.lhs; \
    UNROLL for (int i = 0; i < RHS_RUNS; i++) rhs_run[i] = i ? rhs_run[i - 1] + block.rhs_stride : block.rhs

// K0 outer products. Each vector is loaded just before its first use, which keeps few registers live.
INLINE void add_outer_products(Sums sums[M0][ROW_VECTORS], RHS_PARAMETER, const Block block)
{
    FIND_RUNS(block);
    LhsLanes lhs_held[M0];
#if RHS_K_FASTEST
    RhsLanes rhs_held[N0];
#endif
    UNROLL for (int j = 0; j < K0; j++) {
        SumLanes rhs_row[ROW_VECTORS];
#if RHS_K_FASTEST
        UNROLL for (int i = 0; i < N0; i++) {
            if (j % RHS_LANES == 0) rhs_held[i].all = read_rhs(rhs, rhs_run[i], j);
            rhs_row[i / LANES].lane[i % LANES] = rhs_held[i].lane[j % RHS_LANES];
        }
#else
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) rhs_row[v].all = read_rhs(rhs, rhs_run[j], v * LANES);
#endif
        UNROLL for (int i = 0; i < M0; i++) {
#if LHS_K_FASTEST
            if (j % LHS_LANES == 0) lhs_held[i].all = read_lhs(lhs_run[i], j);
            const SUM scale = lhs_held[i].lane[j % LHS_LANES];
#else
            if (i % LHS_LANES == 0) lhs_held[0].all = read_lhs(lhs_run[j], i);
            const SUM scale = lhs_held[0].lane[i % LHS_LANES];
#endif
            UNROLL for (int v = 0; v < ROW_VECTORS; v++) sums[i][v] += scale * rhs_row[v].all;
        }
    }
}

#if DOT_PRODUCTS
// M0 x N0 dot products, lane by lane: SIMD hardware would otherwise spend its time transposing B.
INLINE void add_dot_products(RhsVector dots[M0][N0], RHS_PARAMETER, const Block block)
{
    FIND_RUNS(block);
    UNROLL for (int j = 0; j < K0; j += RHS_LANES) {
        LhsVector lhs_held[M0];
        UNROLL for (int i = 0; i < M0; i++) lhs_held[i] = read_lhs(lhs_run[i], j);
        UNROLL for (int col = 0; col < N0; col++) {
            const RhsVector rhs_held = read_rhs(rhs, rhs_run[col], j);
            UNROLL for (int i = 0; i < M0; i++) dots[i][col] += lhs_held[i] * rhs_held;
        }
    }
}

INLINE void collect_dot_products(Sums sums[M0][ROW_VECTORS], RhsVector dots[M0][N0])
{
    UNROLL for (int i = 0; i < M0; i++) {
        SumLanes totals[ROW_VECTORS];
        UNROLL for (int col = 0; col < N0; col++) {
            const RhsLanes parts = {dots[i][col]};
            SUM total = 0;
            UNROLL for (int j = 0; j < RHS_LANES; j++) total += parts.lane[j];
            totals[col / LANES].lane[col % LANES] = total;
        }
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) sums[i][v] += totals[v].all;
    }
}
#endif

// The first `count` values of k in a block, one at a time. Padding is never multiplied, whatever it holds.
INLINE void add_leftover(Sums sums[M0][ROW_VECTORS], RHS_PARAMETER, Block block, const int count)
{
    NO_UNROLL for (int j = 0; j < count; j++) {
        FIND_RUNS(block);
        SumLanes rhs_row[ROW_VECTORS];
#if RHS_K_FASTEST
        UNROLL for (int i = 0; i < N0; i++)
            rhs_row[i / LANES].lane[i % LANES] = read_rhs_element(rhs, rhs_run[i], j);
#else
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) rhs_row[v].all = read_rhs(rhs, block.rhs, v * LANES);
        block.rhs += block.rhs_stride;
#endif
        UNROLL for (int i = 0; i < M0; i++) {
            const SUM scale = LHS_K_FASTEST ? read_element(lhs_run[i % LHS_RUNS], 0) : read_element(block.lhs, i);
            UNROLL for (int v = 0; v < ROW_VECTORS; v++) sums[i][v] += scale * rhs_row[v].all;
        }
        block.lhs += LHS_K_FASTEST ? sizeof(Element) : block.lhs_stride;
    }
}
