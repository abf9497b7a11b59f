// out = a + beta * b. Work item (x, 0, z) computes LANES neighbouring elements of matrix z.
//
// It is the epilogue of product.cl on a matrix of one row, with a in the place of the sums and b in that of c.

__kernel void matrix_add(__global const Element *restrict a, EPILOGUE_PARAMETERS, const Sizes sizes)
{
    const uint col = get_global_id(0) * LANES, z = get_global_id(2);
    if (col >= sizes.n || z >= sizes.batch) return;
    const Sources at = find_sources(sizes, z);
    a += (size_t)at.lhs * sizes.n + col;

    LANES_OF(SUM, LANES) values = {0};
    if (OUT_ALIGNED || col + LANES <= sizes.n) values.all = LOAD(FORMAT, SUM, LANES, OUT_ALIGNED, a);
    else UNROLL for (int i = 0; i < LANES; i++) if (col + i < sizes.n) values.lane[i] = LOAD(FORMAT, SUM, 1, 0, a + i);
    finish_vector(EPILOGUE_ARGUMENTS, sizes, at, z, 0, col, 0, values.all);
}
