// Vectors of any power-of-two width, and loads and stores of the four float formats.
//
// jaxgemm writes a kernel's parameters as defines, then this file, then the kernel's own files.
// `jaxgemm kernel` prints the result, which builds alone as OpenCL C 1.2.
//
// No kernel copies a struct or gives one an initializer: Mesa does both through memory.
//
//   USE_FP16   1: the device computes in half. 0: halves are only loaded and stored
//   USE_FP64   1: some operand or result is a double
//   USE_CLANG  1: use Clang's own vector operations. PoCL may leave vloadn and convert_type as function
//              calls, which spill every register, and Mesa splits vloadn into scalar loads
//   USE_MARKS  1: every work item counts itself as it ends, so that the host can tell a killed job
//   AS_FUNCTION  1: the kernel is a plain function (codegen/functions.py). `place` has the item's ids, then the sizes

#if USE_FP16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
#if USE_FP64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// Only where it is needed: Mesa leaves private arrays in memory if Clang has inlined the functions first.
#if defined(__x86_64__) || defined(__aarch64__) || defined(__NV_CL_C_VERSION)
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
// A prefetch. Mesa's way through SPIR-V ends the process at one, on a CPU too.
#if USE_CLANG && (defined(__x86_64__) || defined(__aarch64__))
#define REQUEST_LINE(p) __builtin_prefetch(p, 0, 2)
#define REQUEST_LINE_INTO_L1(p) __builtin_prefetch(p, 0, 3)
#define RARELY(condition) __builtin_expect(condition, 0)
#define APART_ON_CPUS static __attribute__((noinline))
#else
#define REQUEST_LINE(p)
#define REQUEST_LINE_INTO_L1(p)
#define RARELY(condition) (condition)
#define APART_ON_CPUS INLINE
#endif
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// A kernel's parameters end with MARK_PARAMETER and its body with END_KERNEL. It stops early by LEAVE.
#if USE_MARKS
#define MARK_PARAMETER , volatile __global uint *finished_items
#define LEAVE goto end
#define END_KERNEL end: atomic_inc(finished_items)  // one mark for a group would hold two registers until here
#else
#if AS_FUNCTION
#define MARK_PARAMETER , const uint *place
#define __kernel static __attribute__((noinline))
#define __local
#define reqd_work_group_size(x, y, z)
#define get_global_id(axis) (size_t)place[axis]
#define get_global_size(axis) (size_t)place[3 + (axis)]
#else
#define MARK_PARAMETER
#endif
#define LEAVE return
#define END_KERNEL
#endif

#define JOIN_EXPANDED(a, b) a##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)

// A vector of one lane is a scalar.
#define char1 char
#define uchar1 uchar
#define ushort1 ushort
#define int1 int
#define uint1 uint
#define long1 long
#define ulong1 ulong
#define half1 half
#define float1 float
#define double1 double
#define vload1(offset, p) ((p)[offset])
#define vstore1(value, offset, p) ((p)[offset] = (value))
#define vload_half1 vload_half
#define vloada_half1 vload_half
#define vstore_half1 vstore_half

#define VECTOR(type, lanes) JOIN(type, lanes)
#define REINTERPRET(type, lanes, x) JOIN(as_, VECTOR(type, lanes))(x)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

// Between a vector and `lanes` elements of a private array. Mesa would keep a union of the two in memory.
#define GATHER(type, lanes, array, i) (VECTOR(type, lanes))(JOIN(gather_, lanes)(array, i))
#define gather_1(array, i) array[i]
#define gather_2(array, i) gather_1(array, i), gather_1(array, i + 1)
#define gather_4(array, i) gather_2(array, i), gather_2(array, i + 2)
#define gather_8(array, i) gather_4(array, i), gather_4(array, i + 4)
#define gather_16(array, i) gather_8(array, i), gather_8(array, i + 8)
#define SCATTER(type, lanes, value, array, i) \
    do { \
        const VECTOR(type, lanes) scattered = (value); \
        JOIN(scatter_, lanes)(scattered, array, i); \
    } while (0)
#define scatter_1(v, array, i) array[i] = v
#define scatter_2(v, array, i) scatter_1(v.lo, array, i), scatter_1(v.hi, array, i + 1)
#define scatter_4(v, array, i) scatter_2(v.lo, array, i), scatter_2(v.hi, array, i + 2)
#define scatter_8(v, array, i) scatter_4(v.lo, array, i), scatter_4(v.hi, array, i + 4)
#define scatter_16(v, array, i) scatter_8(v.lo, array, i), scatter_8(v.hi, array, i + 8)

#if USE_CLANG
#define CONVERT(type, lanes, x) JOIN(convert_lanes_, lanes)(x, VECTOR(type, lanes))
#define convert_lanes_1(x, type) ((type)(x))
#define convert_lanes_2 __builtin_convertvector
#define convert_lanes_4 __builtin_convertvector
#define convert_lanes_8 __builtin_convertvector
#define convert_lanes_16 __builtin_convertvector
#define UNALIGNED(type, lanes, p) \
    ((__global struct __attribute__((packed, aligned(sizeof(type)))) { VECTOR(type, lanes) all; } *)(p))->all
#define READ_UNALIGNED(type, lanes, p) UNALIGNED(type, lanes, p)
#define WRITE_UNALIGNED(type, lanes, value, p) UNALIGNED(type, lanes, p) = (value)
#else
#define CONVERT(type, lanes, x) JOIN(convert_, VECTOR(type, lanes))(x)
#define READ_UNALIGNED(type, lanes, p) vload##lanes(0, (__global const type *)(p))
#define WRITE_UNALIGNED(type, lanes, value, p) vstore##lanes(value, 0, (__global type *)(p))
#endif

// An aligned vector is dereferenced, since that is one access with every compiler.
#define READ(type, lanes, aligned, p) \
    ((aligned) ? *(__global const VECTOR(type, lanes) *)(p) : READ_UNALIGNED(type, lanes, p))
#define WRITE(type, lanes, aligned, value, p) \
    do { \
        if (aligned) *(__global VECTOR(type, lanes) *)(p) = (value); \
        else WRITE_UNALIGNED(type, lanes, value, p); \
    } while (0)

// A format is f16, bf16, f32 or f64. Loads are exact, and stores round to nearest, ties to even.
#define STORED(format) JOIN(stored_, format)
#define LOAD(format, type, lanes, aligned, p) CONVERT(type, lanes, JOIN(load_, format)(lanes, aligned, p))
#define STORE(format, lanes, aligned, value, p) JOIN(store_, format)(lanes, aligned, value, p)

// Booleans are 0 or 1.
#define stored_pred uchar
#define load_pred(lanes, aligned, p) (VECTOR(uchar, lanes))READ(uchar, lanes, aligned, p)
#define store_pred(lanes, aligned, value, p) WRITE(uchar, lanes, aligned, CONVERT(uchar, lanes, value), p)

// Rows that a region has rounded, and brought within range.
#define stored_i8 char
#define load_i8(lanes, aligned, p) (VECTOR(char, lanes))READ(char, lanes, aligned, p)
#define store_i8(lanes, aligned, value, p) WRITE(char, lanes, aligned, CONVERT(char, lanes, CONVERT(int, lanes, value)), p)

// Exact sums, and group sizes.
#define stored_i32 int
#define load_i32(lanes, aligned, p) READ(int, lanes, aligned, p)
#define store_i32(lanes, aligned, value, p) WRITE(int, lanes, aligned, value, p)

#define stored_f64 double
#define load_f64(lanes, aligned, p) READ(double, lanes, aligned, p)
#define store_f64(lanes, aligned, value, p) WRITE(double, lanes, aligned, CONVERT(double, lanes, value), p)

#define stored_f32 float
#define load_f32(lanes, aligned, p) READ(float, lanes, aligned, p)
#define store_f32(lanes, aligned, value, p) WRITE(float, lanes, aligned, CONVERT(float, lanes, value), p)

// Mesa loads at most four lanes at a time, so eight 16-bit elements are read as four pairs.
#define READ_SHORTS(lanes, aligned, p) JOIN(read_shorts_, lanes)(lanes, aligned, p)
#define read_shorts_1(lanes, aligned, p) (VECTOR(ushort, lanes))READ(ushort, lanes, aligned, p)
#define read_shorts_2 read_shorts_1
#define read_shorts_4 read_shorts_1
#define read_shorts_8(lanes, aligned, p) \
    ((aligned) ? as_ushort8(*(__global const uint4 *)(p)) : READ_UNALIGNED(ushort, 8, p))
#define read_shorts_16 read_shorts_1

#define stored_f16 ushort
#if USE_FP16
#define load_f16(lanes, aligned, p) REINTERPRET(half, lanes, READ_SHORTS(lanes, aligned, p))
#define store_f16(lanes, aligned, value, p) WRITE(half, lanes, aligned, CONVERT(half, lanes, value), p)
#else
// PoCL takes the address of vload_halfn and vstore_halfn to be aligned to the whole vector, so it gets such a one.
#if defined(__x86_64__) || defined(__aarch64__)
#define store_f16(lanes, aligned, value, p) \
    do { \
        VECTOR(ushort, lanes) bits; \
        vstore_half##lanes(value, 0, (half *)&bits); \
        WRITE(ushort, lanes, aligned, bits, p); \
    } while (0)
#else
#define store_f16(lanes, aligned, value, p) vstore_half##lanes(value, 0, (__global half *)(p))
#endif
#if USE_CLANG && (defined(__F16C__) || defined(__aarch64__))  // a CPU that converts halves in one instruction
#define load_f16(lanes, aligned, p) JOIN(widen_, lanes)(READ(ushort, lanes, aligned, p), lanes)
#define widen_1(bits, lanes) widen_2((ushort2)(bits), 2).x
#define widen_2(bits, lanes) CONVERT(float, lanes, __builtin_astype(bits, halves##lanes))
#define widen_4 widen_2
#define widen_8 widen_2
#define widen_16 widen_2
typedef half halves2 __attribute__((ext_vector_type(2))), halves4 __attribute__((ext_vector_type(4))),
    halves8 __attribute__((ext_vector_type(8))), halves16 __attribute__((ext_vector_type(16)));
#elif defined(__x86_64__) || defined(__aarch64__)
#define load_f16(lanes, aligned, p) JOIN(widen_, lanes)(READ(ushort, lanes, aligned, p))
#define DEFINE_WIDEN(lanes) \
    INLINE VECTOR(float, lanes) widen_##lanes(const VECTOR(ushort, lanes) bits) { return vload_half##lanes(0, (const half *)&bits); }
DEFINE_WIDEN(1) DEFINE_WIDEN(2) DEFINE_WIDEN(4) DEFINE_WIDEN(8) DEFINE_WIDEN(16)
#else
#define load_f16(lanes, aligned, p) \
    ((aligned) ? vloada_half##lanes(0, (__global const half *)(p)) : vload_half##lanes(0, (__global const half *)(p)))
#endif
#endif

// bf16 is the upper half of an f32. Rounding could carry a NaN into infinity, so NaN is stored as such.
#define stored_bf16 ushort
#define load_bf16(lanes, aligned, p) \
    REINTERPRET(float, lanes, CONVERT(uint, lanes, READ_SHORTS(lanes, aligned, p)) << 16)
#define store_bf16(lanes, aligned, value, p) \
    do { \
        VECTOR(uint, lanes) bits = REINTERPRET(uint, lanes, CONVERT(float, lanes, value)); \
        bits = (bits & 0x7fffffffu) > 0x7f800000u ? (VECTOR(uint, lanes))0x7fc00000u \
                                                  : bits + 0x7fffu + (bits >> 16 & 1u); \
        WRITE(ushort, lanes, aligned, CONVERT(ushort, lanes, bits >> 16), p); \
    } while (0)

// The error of a sum grows with its length. So a long one is moved into a total after every run of terms, and
// goes on from what that addition has rounded off. An infinite total leaves nothing over.
#define END_RUN(type, total, sum) \
    do { \
        const type before = total, after = before + sum; \
        sum = after - after == 0 ? sum - (after - before) : 0; \
        total = after; \
    } while (0)

// Of `count` vectors of several lanes. Afterwards lane i of x, counted on through its vectors, has the sum of
// vector i. Each round adds neighbouring lanes, and puts two vectors into one.
#define ADD_ACROSS_LANES(type, lanes, count, x) \
    UNROLL for (int merged = 1; merged < lanes; merged *= 2) UNROLL for (int each = 0; each < count; each += 2) { \
        if (each > 0 && each * merged >= count) continue; \
        const type one = x[each], other = x[each + ((each + 1) * merged < count)]; \
        x[each / 2] = (type)(one.even, other.even) + (type)(one.odd, other.odd); \
    }

// A program's roundings, in f32, to nearest with ties to even.
#define AS_BITS(lanes, x) REINTERPRET(uint, lanes, x)
#define ROUND_TO_BF16(lanes, x) \
    ((x) != (x) ? (x) \
                : REINTERPRET(float, lanes, (AS_BITS(lanes, x) + 0x7fffu + (AS_BITS(lanes, x) >> 16 & 1u)) & 0xffff0000u))
// Adding 2^13 times x's leading bit pushes the bits that f16 lacks out of an f32.
#define F16_SHIFTER(lanes, x) (8192 * clamp(REINTERPRET(float, lanes, AS_BITS(lanes, x) & 0x7f800000u), 0x1p-14f, 0x1p15f))
#define ROUND_TO_F16(lanes, x) \
    copysign(fabs(x) >= 65520 ? (VECTOR(float, lanes))INFINITY : fabs(x) + F16_SHIFTER(lanes, x) - F16_SHIFTER(lanes, x), x)

// PoCL's exp is a call, around which every register is spilled. This is 2^n exp(r), within two units in the last
// place. Adding 1.5 * 2^23 leaves n in the low bits, and 2^n goes as two factors so that neither overflows.
#if USE_CLANG && defined(__x86_64__) && !USE_FP64
#define DEFINE_EXP(Floats, Words) \
    INLINE __attribute__((overloadable)) Floats EXP(const Floats given) \
    { \
        const Floats x = given < -104 ? 0 : given > 89 ? 89 : given; \
        const Floats shifted = x * M_LOG2E_F + 0x1.8p23f, n = shifted - 0x1.8p23f; \
        const Floats r = n * 2.1219444e-4f + (n * -0.693359375f + x); \
        const Floats tail = 0.49999994f + r * (0.16666521f + r * (0.041668389f + r * (0.00836871f + r * 0.0013814613f))); \
        const Words whole = as_##Words(shifted), part = whole >> 1; \
        const Floats y = (1 + (r + r * r * tail)) * as_##Floats((part + 127) << 23); \
        return given < -104 ? 0 : y * as_##Floats((whole - part + 127) << 23); \
    }
DEFINE_EXP(float, uint) DEFINE_EXP(float2, uint2) DEFINE_EXP(float4, uint4) DEFINE_EXP(float8, uint8) DEFINE_EXP(float16, uint16)
#else
#define EXP exp
#endif

// In f32. PoCL's own take as long as a product with k = 300. The polynomials are least-squares fits, within 2e-7.
#define ERF(x) (fabs(x) < 1 ? (x) * ERF_OVER_X((x) * (x)) : copysign(1 - ERFC_OF_SIZE(x), x))
#define ERFC(x) ((x) < 0 ? 2 - ERFC_OF_SIZE(x) : ERFC_OF_SIZE(x))
#define ERFC_OF_SIZE(x) (EXP(-(x) * (x)) * SCALED_ERFC(1 / (1 + 0.5f * fabs(x))))
#define ERF_OVER_X(u) \
    (1.1283791f + (u) * (-0.3761232f + (u) * (0.112801306f + (u) * (-0.026709955f + (u) * (0.0049160267f \
     + (u) * -0.0005625399f)))))
#define SCALED_ERFC(t) \
    ((t) * (0.2820819f + (t) * (0.28246242f + (t) * (0.24241365f + (t) * (0.20563285f + (t) * (-0.03407043f \
     + (t) * (0.28952697f + (t) * (-0.49774396f + (t) * (0.28990096f + (t) * -0.060204413f)))))))))
