// How a tile finds its operands, in place or packed, in a buffer or an image.
//
// An operand is made of lines, each k long: the rows of A, or the columns of B. A tile reads them in blocks
// of K0 values of k. A block is a few contiguous runs, `stride` apart, and the next block is `step` further on.
//
//   K_FASTEST = 1: a run for each line        K_FASTEST = 0: a run for each k
//
//      run 0:  line 0, k 0 1 2 3                 run 0:  k 0, lines 0 1 2 3
//      run 1:  line 1, k 0 1 2 3                 run 1:  k 1, lines 0 1 2 3
//
// For each of LHS_ and RHS_:
//   K_FASTEST    as above. In place, it is 1 for A and for a transposed B
//   GROUP        0: in place. Otherwise packed, with this many blocks side by side (Arm's v0 and h0)
//   INTERLEAVE   1: the blocks of a group alternate, run by run
//   LANES        elements in one load; it divides a run
//   ALIGNED      1: every load starts at a multiple of its size
// and RHS_IMAGE  1: B is an image of four elements a pixel

#define LHS_RUNS (LHS_K_FASTEST ? M0 : K0)
#define RHS_RUNS (RHS_K_FASTEST ? N0 : K0)

// A place in a stack of stored matrices, or the distance between two: elements along a row, then rows.
typedef uint2 Place;

// The first line that a tile reads, given the first that it stores. In place there is no padding to read, so the last
// tile moves back over its neighbour instead of overhanging. Tiles are never larger than the matrix.
INLINE uint first_line(const uint stored, const uint block, const uint lines, const bool packed)
{
    return packed ? stored : MIN(stored, lines - block);
}

#define LAYOUT_PARAMETERS const uint block, const bool k_fastest, const uint group, const bool interleave
#define LHS_LAYOUT M0, LHS_K_FASTEST, LHS_GROUP, LHS_INTERLEAVE
#define RHS_LAYOUT N0, RHS_K_FASTEST, RHS_GROUP, RHS_INTERLEAVE

// Where the tile that begins at `line` starts, in the matrix that begins at `first_row`.
INLINE Place find_start(LAYOUT_PARAMETERS, const uint first_row, const uint line)
{
    if (group == 0) return k_fastest ? (Place)(0, first_row + line) : (Place)(line, first_row);
    const uint tile = line / block, run = k_fastest ? K0 : block;
    return (Place)(tile % group * (interleave ? run : block * K0), first_row + tile / group);
}

INLINE Place find_stride(LAYOUT_PARAMETERS)
{
    if (group == 0) return (Place)(0, 1);
    return (Place)((k_fastest ? K0 : block) * (interleave ? group : 1), 0);
}

INLINE Place find_step(LAYOUT_PARAMETERS)
{
    if (group == 0) return k_fastest ? (Place)(K0, 0) : (Place)(0, K0);
    return (Place)(block * K0 * group, 0);
}

// Cursors count bytes or pixels, so that moving one is an addition and nothing else.
typedef __global const uchar *LhsCursor;
typedef VECTOR(SUM, LHS_LANES) LhsVector;
typedef VECTOR(SUM, RHS_LANES) RhsVector;

INLINE size_t bytes_to(const Place place, const uint pitch)
{
    return ((size_t)place.y * pitch + place.x) * sizeof(Element);
}

INLINE LhsVector read_lhs(const LhsCursor run, const int first)
{
    return LOAD(FORMAT, SUM, LHS_LANES, LHS_ALIGNED, run + first * sizeof(Element));
}

INLINE SUM read_element(__global const uchar *run, const int index)
{
    return LOAD(FORMAT, SUM, 1, 0, run + index * sizeof(Element));
}

#if RHS_IMAGE

#define RHS_PARAMETER __read_only image2d_t rhs
#define RHS_KERNEL_PARAMETER RHS_PARAMETER
#define RHS_ORIGIN (int2)(0, 0)
#define RHS_DISTANCE(place, pitch) (int2)((int)((place).x / 4), (int)(place).y)
#define read_image_float read_imagef
#define read_image_half read_imageh
#define read_image_double(...) convert_double4(read_imagef(__VA_ARGS__))
typedef int2 RhsCursor;
typedef int2 RhsDistance;

__constant sampler_t exact_pixel = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;

INLINE RhsVector read_rhs(RHS_PARAMETER, const RhsCursor run, const int first)
{
    return JOIN(read_image_, SUM)(rhs, exact_pixel, run + (int2)(first / 4, 0));
}

INLINE SUM read_rhs_element(RHS_PARAMETER, const RhsCursor run, const int index)
{
    const RhsVector pixel = read_rhs(rhs, run, index);
    const VECTOR(SUM, 2) pair = index & 2 ? pixel.hi : pixel.lo;
    return index & 1 ? pair.y : pair.x;
}

#else

#define RHS_PARAMETER __global const uchar *rhs  // Oclgrind cannot run an inlined function that has `restrict`
#define RHS_KERNEL_PARAMETER __global const uchar *restrict rhs
#define RHS_ORIGIN rhs
#define RHS_DISTANCE bytes_to
typedef __global const uchar *RhsCursor;
typedef size_t RhsDistance;

INLINE RhsVector read_rhs(RHS_PARAMETER, const RhsCursor run, const int first)
{
    return LOAD(FORMAT, SUM, RHS_LANES, RHS_ALIGNED, run + first * sizeof(Element));
}

INLINE SUM read_rhs_element(RHS_PARAMETER, const RhsCursor run, const int index)
{
    return read_element(run, index);
}

#endif
