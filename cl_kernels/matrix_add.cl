// out = a + beta * b. Work item (x, 0, z) computes LANES neighbouring elements of matrix z.
//
// It is the epilogue of product.cl on a matrix of one row, with a in the place of the sums and b and beta as inputs.

__kernel void matrix_add(__global const Element *restrict a, EPILOGUE_PARAMETERS const Sizes sizes MARK_PARAMETER)
{
    const uint col = get_global_id(0) * LANES, z = get_global_id(2);
    if (col >= sizes.n || z >= sizes.batch) LEAVE;
    a += (size_t)batch_index(&sizes, OF_LHS, z) * sizes.n + col;

    Sums values;
    LOAD_UP_TO(FORMAT, SUM, OUT_ALIGNED, (int)(sizes.n - col), a, values)
    finish_vector(EPILOGUE_ARGUMENTS &sizes, z, 0, col, 0, values);
    END_KERNEL;
}
