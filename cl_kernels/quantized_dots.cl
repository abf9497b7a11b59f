// A quantized product as M0 x N0 dot products, with both operands read along k. B is expanded in registers.
//
// SPLITS neighbouring items share a tile, and take steps of k in turn. So a few rows still fill a GPU, and
// neighbours load neighbouring bytes. Their sums meet once, in local memory, in a fixed order.
//
//   GROUP_SIZE     a multiple of SPLITS
//   ABREAST        tiles that an item takes one after the other. On a GPU it is 1
//   STEP           values of k in one step
//   WIDE_LOADS     1: a step is one aligned load of 16 bytes from each line of B, all within one block
//   INTEGER_STEPS  1: such a step is also within one block of an int8 A, and B holds integers
//   WORD_LANES     1: a step is one vector of words from each line of B, each word eight 4-bit values of one block
//   BYTE_DOT       defined: such a word is also within one block of an int8 A, and B holds integers
//   OVERLAPS       1: the last such step ends with k, and A counts as 0 where it repeats the one before
//   STEP_BLOCKS    that such a step spans
//   RHS_TABLE      1: B is t4
//   SHORT_TABLE    1: bf16 holds all of that table's values
//   MOST_STEPS     of those, in k
//   PARTIAL_LANES  of each sum: WIDTH on a CPU, 1 on a GPU
//   KHR_DOT        1: Khronos's integer dot product is an instruction, and not emulated
//   ARM_DOT        1: the device lists Arm's. Its macro proves nothing: some compilers define all that they know

typedef VECTOR(SUM, PARTIAL_LANES) Partial;
#define AHEAD 4096  // bytes that a CPU asks for, beyond the next tile
#define EACH_SUM(i, j) UNROLL for (int i = 0; i < M0; i++) UNROLL for (int j = 0; j < N0; j++)

INLINE Partial add_products(Partial sum, const Floats a, const Floats b)
{
#if PARTIAL_LANES == WIDTH
    ADD_TO(WIDTH, sum, a * b);
#elif INTEGER_SUMS
    ADD_TO(1, sum, a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w);
#else
    sum += a.x * b.x, sum += a.y * b.y, sum += a.z * b.z, sum += a.w * b.w;
#endif
    return sum;
}

INLINE Sums across_lanes(Partial sums[N0])
{
    SUM lanes[N0 + PARTIAL_LANES];
#if PARTIAL_LANES > 1 && INTEGER_SUMS  // which wrap
    ADD_ACROSS_LANES(VECTOR(uint, WIDTH), WIDTH, N0, ((VECTOR(uint, WIDTH) *)sums));
#elif PARTIAL_LANES > 1
    ADD_ACROSS_LANES(Partial, WIDTH, N0, sums);
#endif
    UNROLL for (int j = 0; j < N0; j += PARTIAL_LANES) SCATTER(SUM, PARTIAL_LANES, sums[j / PARTIAL_LANES], lanes, j);
    return GATHER(SUM, LANES, lanes, 0);
}

#if WIDE_LOADS
#define AS_FLOATS(word) CONVERT(float, 4, as_char4(word))

#if INTEGER_STEPS
#if KHR_DOT && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
#define DOT(a, b) dot_4x8packed_ss_int(a, b)
#elif ARM_DOT
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define DOT(a, b) arm_dot(as_char4(a), as_char4(b))
#endif
#define DOTS(a, b) (DOT((a).x, (b).x) + DOT((a).y, (b).y) + DOT((a).z, (b).z) + DOT((a).w, (b).w))
#endif

// Quad number `quad` of the values in a word. Masks and byte conversions cost a Mali less than shifts do, so
// nibbles stay in the top of their bytes, as 16 times their values.
INLINE Floats from_word(const uint word, const int quad)
{
#if RHS_TABLE
    return 16 * look_up_4((uint4)(word >> 16 * quad) >> (uint4)(0, 4, 8, 12) & 15);
#elif RHS_BITS == 4
    const float4 even = AS_FLOATS(word << 4 & 0xf0f0f0f0u), odd = AS_FLOATS(word & 0xf0f0f0f0u);
    return quad ? (float4)(even.z, odd.z, even.w, odd.w) : (float4)(even.x, odd.x, even.y, odd.y);
#else
#define from_i8(lanes, bytes) AS_FLOATS(word)
    return JOIN(from_, RHS_FORMAT)(4, CONVERT(uint, 4, as_uchar4(word)));
#endif
}
#endif

#if WORD_LANES
typedef VECTOR(uint, WIDTH) Words;

#if SHORT_TABLE && USE_CLANG && WIDTH == 8 && defined(__AVX2__)
// One AVX2 shuffle looks up 32 bytes, where `look_up_8` takes four instructions for 8 floats.
#define LOOKS_UP_BYTES 1
typedef char Bytes __attribute__((vector_size(32)));
#define TWICE(bytes) __builtin_astype((uint8)(as_uint4(bytes), as_uint4(bytes)), Bytes)
#define LOOK_UP(table, codes) __builtin_ia32_pshufb256(table, __builtin_astype(codes, Bytes))
#define TABLE_BYTES(shift) TWICE(CONVERT(uchar, 16, as_uint16((float16)(TABLE)) >> shift))
#endif

// Shifts bound AVX2. So a nibble stays in the top of its word, as 2^28 times its value, and a load that starts
// up to three bytes early brings an odd one there.
#if USE_CLANG && WIDTH == 8 && defined(__AVX2__) && !RHS_TABLE && RHS_SCALES < 2 && !defined(BYTE_DOT)
#define STAYS_ON_TOP 1
#endif

INLINE Floats from_nibbles(__global const uchar *p, const int nibble)
{
    const Words words = READ(uint, WIDTH, 0, p);
#if STAYS_ON_TOP
    const Words top = nibble % 2 ? READ(uint, WIDTH, 0, p + nibble / 2 - 3) : words << (28 - 4 * nibble);
    return CONVERT(float, WIDTH, as_int8(top & 0xf0000000));
#elif LOOKS_UP_BYTES
    // In this order, interleaving the two bytes of each value leaves it in its word's lane.
    const Bytes order = TWICE((uchar16)(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const Words codes = __builtin_astype(LOOK_UP(__builtin_astype(words, Bytes), order), Words) >> nibble % 2 * 4 & 0x0f0f0f0f;
    const Bytes low = LOOK_UP(TABLE_BYTES(16), codes), high = LOOK_UP(TABLE_BYTES(24), codes);
    Words halves;
    if (nibble < 4) __asm__("vpunpcklbw %2, %1, %0" : "=x"(halves) : "x"(low), "x"(high));
    else __asm__("vpunpckhbw %2, %1, %0" : "=x"(halves) : "x"(low), "x"(high));
    return as_float8(nibble & 2 ? halves & 0xffff0000 : halves << 16);
#elif RHS_TABLE
    return JOIN(look_up_, WIDTH)(words >> 4 * nibble & 15);
#elif USE_CLANG && WIDTH == 16 && defined(__AVX512F__)  // a permutation reads only the low four bits of an index
    return __builtin_ia32_permvarsf512((float16)(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1),
                                       as_int16(words >> 4 * nibble));
#else
    return CONVERT(float, WIDTH, REINTERPRET(int, WIDTH, words << (28 - 4 * nibble)) >> 28);
#endif
}

#ifdef BYTE_DOT
// A row's part of a step. The dot products take B's values plus 8, and `start` makes up for that.
typedef struct {
    Quads even, odd, start;
    Floats scale, sum;
} Staged;

INLINE Staged stage(OPERAND_PARAMETERS(LHS, lhs), const uint2 line, const uint first, const uint repeated)
{
    float scales[WIDTH];
    int is_new[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) {
        scales[i] = LHS_SCALES ? lhs_entry(lhs_scales, line, first + 8 * i) : 1;
        is_new[i] = -(8 * i >= repeated);
    }
    const Quads front = READ(int, WIDTH, 0, lhs + line.x + first), back = READ(int, WIDTH, 0, lhs + line.x + first + STEP / 2);
    const Words low = REINTERPRET(uint, WIDTH, (Quads)(front.even, back.even) & GATHER(int, WIDTH, is_new, 0));
    const Words high = REINTERPRET(uint, WIDTH, (Quads)(front.odd, back.odd) & GATHER(int, WIDTH, is_new, 0));
#define EVEN_BYTES(low, high) \
    REINTERPRET(int, WIDTH, ((low) & 0xff) | ((low) >> 8 & 0xff00) | ((high) & 0xff) << 16 | ((high) & 0xff0000) << 8)
    const Quads even = EVEN_BYTES(low, high), odd = EVEN_BYTES(low >> 8, high >> 8);
    const Quads sum = add_dots(add_dots(0, 0x01010101, even), 0x01010101, odd);
    return (Staged){even, odd, -8 * sum, GATHER(float, WIDTH, scales, 0), CONVERT(float, WIDTH, sum)};
}
#else
typedef struct { Floats values[8]; } Staged;

INLINE Staged stage(OPERAND_PARAMETERS(LHS, lhs), const uint2 line, const uint first, const uint repeated)
{
    Staged a;
    UNROLL for (int v = 0; v < 8; v++)
        a.values[v] = v * WIDTH < repeated ? 0 : read_lhs(OPERAND(lhs), line, first + v * WIDTH, WIDTH);
    DEINTERLEAVE(Floats, 8, a.values);  // each then holds what one nibble of the words is multiplied by
    return a;
}
#endif

#if STAYS_ON_TOP
// Divides a row by 2^28, and returns the factor that each lane's sum still needs. A lane stays as it is if that
// would cost one of its values bits, unless another is so large that its products could overflow.
INLINE Floats shrink(Staged staged[][M0], const int row, const uint steps)
{
    int8 has_tiny = 0, has_huge = 0;
    NO_UNROLL for (uint step = 0; step < steps; step++) UNROLL for (int v = 0; v < 8; v++) {
        const int8 size = as_int8(staged[step][row].values[v]) & 0x7fffffff;
        has_tiny |= size > 0 & size < as_int(0x1p-98f), has_huge |= size > as_int(0x1p64f);
    }
    const int8 stays = has_tiny & ~has_huge;
    NO_UNROLL for (uint step = 0; step < steps; step++)
        UNROLL for (int v = 0; v < 8; v++) staged[step][row].values[v] *= stays ? 1 : (Floats)0x1p-28f;
    return stays ? 0x1p-28f : (Floats)1;
}
#endif

// The scale, or the offset, of each word of a step.
INLINE Floats of_words(__global const STORED(RHS_SCALE_FORMAT) *entries, const uint2 line, const size_t along)
{
    float blocks[STEP_BLOCKS], lanes[WIDTH];
    entries += line.y + BLOCK_OF(along, RHS_BLOCK_COLS);
#define IS_f16 1
#if JOIN(IS_, RHS_SCALE_FORMAT) && STEP_BLOCKS == 2 && USE_CLANG && WIDTH == 8 && defined(__AVX2__) && defined(__F16C__)
    Floats pairs;  // Clang would take twice the instructions
    __asm__("vpbroadcastd %1, %x0\n\tvcvtph2ps %x0, %0" : "=x"(pairs) : "m"(*(__global const ushort (*)[2])entries));
    return pairs.s00005555;
#endif
    SCATTER(float, STEP_BLOCKS, LOAD(RHS_SCALE_FORMAT, float, STEP_BLOCKS, 0, entries), blocks, 0);
    UNROLL for (int i = 0; i < WIDTH; i++) lanes[i] = blocks[i * STEP_BLOCKS / WIDTH];
    return GATHER(float, WIDTH, lanes, 0);
}
#endif

__kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1)))
void quantized_dots(OPERAND_PARAMETERS(LHS, lhs), OPERAND_PARAMETERS(RHS, rhs), EPILOGUE_PARAMETERS const Sizes sizes MARK_PARAMETER)
{
    // Tiles down the result come first, so that they find their lines of B in the cache.
    const uint split = get_global_id(0) % SPLITS, tile = get_global_id(0) / SPLITS, z = get_global_id(2);
    const uint tiles_down = count_tiles(&sizes, M0);
    const Share share = FIND_SHARE(&sizes, z, tile % tiles_down, M0);
    const uint lhs_matrix = batch_index(&sizes, OF_LHS, z), rhs_matrix = batch_index(&sizes, OF_RHS, z) + share.group;
    const uint row = share.row;
    uint col = tile / tiles_down * ABREAST * N0;
    const uint k = col < sizes.n ? share.k_end : 0, whole_steps_end = OVERLAPS ? k : k / STEP * STEP;

#if WORD_LANES  // the item's tiles share their rows, in the order of the nibbles
    Staged staged[MOST_STEPS][M0];
    const uint steps = (share.k_end + OVERLAPS * (STEP - 1)) / STEP;
    NO_UNROLL for (uint step = 0; step < steps; step++) {
        const uint first = MIN(step * STEP, sizes.k - STEP);
        NO_UNROLL for (int i = 0; i < M0; i++) {
            const uint2 line = lhs_line(&sizes, lhs_matrix, MIN(row + i, sizes.m - 1));
            staged[step][i] = stage(OPERAND(lhs), line, first, step * STEP - first);
        }
    }
#endif
#if STAYS_ON_TOP
    Floats factors[M0];
    NO_UNROLL for (int i = 0; i < M0; i++) factors[i] = shrink(staged, i, steps);
    Words first_line[1 + MOST_STEPS];  // a copy, since nothing may be read before B
    if (col == 0) __builtin_memcpy(first_line + 1, rhs, sizes.k / 2);
#define LINE_AT(start) ((start) ? rhs + (start) : (__global const uchar *)(size_t)(first_line + 1))
#else
#define LINE_AT(start) (rhs + (start))
#endif

#if SPLITS > 1
    __local Sums shared[GROUP_SIZE][M0];
#endif

    const uint end_col = MIN(col + ABREAST * N0, sizes.n);
    do {
        uint2 rows[M0], cols[N0];
        UNROLL for (int i = 0; i < M0; i++) rows[i] = lhs_line(&sizes, lhs_matrix, MIN(row + i, sizes.m - 1));
        UNROLL for (int j = 0; j < N0; j++) cols[j] = rhs_line(&sizes, rhs_matrix, MIN(col + j, sizes.n - 1));
        Partial sums[M0][N0];
        EACH_SUM(i, j) sums[i][j] = 0;
#if RUN
        volatile Partial earlier[M0][N0];
        EACH_SUM(i, j) earlier[i][j] = 0;
#endif

#define ADD_VECTORS(along, count, b_vector) \
        do { \
            Floats a[M0]; \
            UNROLL for (int i = 0; i < M0; i++) a[i] = read_lhs(OPERAND(lhs), rows[i], along, count); \
            UNROLL for (int j = 0; j < N0; j++) { \
                const Floats b = b_vector; \
                UNROLL for (int i = 0; i < M0; i++) sums[i][j] = add_products(sums[i][j], a[i], b); \
            } \
        } while (0)

        NO_UNROLL for (INDEX along = split * STEP; along < whole_steps_end; along += SPLITS * STEP) {
#if PARTIAL_LANES > 1  // a line is too short for a CPU to see the next tiles' coming
            UNROLL for (int i = 0; i < N0 * STEP * RHS_BITS / 8; i += 64)
                REQUEST_LINE(rhs + cols[0].x + N0 * (sizes.k + along) * RHS_BITS / 8 + AHEAD + i);
#endif
#if WORD_LANES
            const Staged *const a = staged[along / STEP];
            const INDEX first = OVERLAPS ? MIN(along, k - STEP) : along;
            __global const uchar *words_at[N0];
            UNROLL for (int j = 0; j < N0; j++) {
                words_at[j] = LINE_AT(cols[j].x) + first / 2;
#if STAYS_ON_TOP
                __asm__("" : "+r"(words_at[j]));  // or each of its loads would get a pointer of its own
#endif
            }
#define SCALE_OF(j) (RHS_SCALES ? of_words(rhs_scales, cols[j], first) : 1)
#ifdef BYTE_DOT
            UNROLL for (int j = 0; j < N0; j++) {
                const Words words = READ(uint, WIDTH, 0, words_at[j]) ^ 0x88888888;
                const Quads even = REINTERPRET(int, WIDTH, words & 0x0f0f0f0f), odd = REINTERPRET(int, WIDTH, words >> 4 & 0x0f0f0f0f);
                const Floats scale = SCALE_OF(j);
                UNROLL for (int i = 0; i < M0; i++) {
                    const Floats total = CONVERT(float, WIDTH, add_dots(add_dots(a[i].start, even, a[i].even), odd, a[i].odd));
                    const Floats shift = RHS_SCALES == 2 ? of_words(rhs_offsets, cols[j], first) * a[i].sum : -0.0f;
                    sums[i][j] += SCALED(RHS, total, scale, shift) * a[i].scale;
                }
            }
#else
            // One row's sums are a chain, so several lines take turns, where AVX2's registers allow.
            enum { TURNS = M0 == 1 && WIDTH == 8 && RHS_SCALES < 2 && !RHS_TABLE ? MIN(N0, 4) : 1 };
            UNROLL for (int line = 0; line < N0; line += TURNS) {
                Floats parts[M0][N0];
                UNROLL for (int v = 0; v < 8; v++) UNROLL for (int j = line; j < line + TURNS; j++) {
                    Floats b = from_nibbles(words_at[j], v);
                    if (RHS_SCALES == 2) b = SCALED(RHS, b, SCALE_OF(j), of_words(rhs_offsets, cols[j], first));
                    UNROLL for (int i = 0; i < M0; i++) parts[i][j] = v ? parts[i][j] + a[i].values[v] * b : a[i].values[v] * b;
                }
                UNROLL for (int j = line; j < line + TURNS; j++)
                    UNROLL for (int i = 0; i < M0; i++) sums[i][j] += RHS_SCALES == 1 ? parts[i][j] * SCALE_OF(j) : parts[i][j];
            }
#endif
#elif WIDE_LOADS
            uint4 words[N0];
            UNROLL for (int j = 0; j < N0; j++) words[j] = READ(uint, 4, 1, rhs + cols[j].x + along / (8 / RHS_BITS));
#ifdef DOT
            UNROLL for (int i = 0; i < M0; i++) {
                __global const uchar *const values = lhs + rows[i].x + along;
#if RHS_BITS == 4  // a byte of B holds an even and an odd value, so A's are sorted likewise
                const uchar16 first = as_uchar16(READ(uint, 4, 1, values)), second = as_uchar16(READ(uint, 4, 1, values + 16));
                const uint4 a = as_uint4((uchar16)(first.even, second.even)), odd = as_uint4((uchar16)(first.odd, second.odd));
#else
                const uint4 a = READ(uint, 4, 1, values), odd = 0;
#endif
                const float scale = LHS_SCALES ? lhs_entry(lhs_scales, rows[i], along) : 1;
                const float row_sum = RHS_SCALES == 2 ? DOTS(a, (uint4)0x01010101) + DOTS(odd, (uint4)0x01010101) : 0;
                UNROLL for (int j = 0; j < N0; j++) {
                    const uint4 b = words[j];
                    const int total = RHS_BITS == 4 ? (DOTS(a, b << 4 & 0xf0f0f0f0u) + DOTS(odd, b & 0xf0f0f0f0u)) >> 4 : DOTS(a, b);
#if INTEGER_SUMS
                    sums[i][j] = as_int(as_uint(sums[i][j]) + as_uint(total));
#else
                    const float factor = RHS_SCALES ? rhs_entry(rhs_scales, cols[j], along) : 1;
                    const float shift = RHS_SCALES == 2 ? rhs_entry(rhs_offsets, cols[j], along) * row_sum : 0;
                    sums[i][j] += SCALED(RHS, (float)total, factor, shift) * scale;
#endif
                }
            }
#else
            float scales[N0], offsets[N0];
            UNROLL for (int j = 0; j < N0; j++) {
                scales[j] = (RHS_SCALES ? rhs_entry(rhs_scales, cols[j], along) : 1) * (RHS_BITS == 4 ? 0.0625f : 1);
                offsets[j] = RHS_SCALES == 2 ? rhs_entry(rhs_offsets, cols[j], along) * (RHS_BITS == 4 && RHS_SHIFTS_FIRST ? 16 : 1)
                                             : -0.0f;
            }
            // Words move through the first place, as a loop that is not unrolled needs few registers.
            NO_UNROLL for (uint first = along; first < along + STEP; first += STEP / 4) {
                ADD_VECTORS(first, WIDTH, SCALED(RHS, from_word(words[j].x, 0), scales[j], offsets[j]));
                if (RHS_BITS == 4) ADD_VECTORS(first + WIDTH, WIDTH, SCALED(RHS, from_word(words[j].x, 1), scales[j], offsets[j]));
                UNROLL for (int j = 0; j < N0; j++) words[j] = words[j].yzwx;
            }
#endif
#else
            UNROLL for (int part = 0; part < STEP; part += WIDTH)
                ADD_VECTORS(along + part, WIDTH, read_rhs(OPERAND(rhs), cols[j], along + part, WIDTH));
#endif
#if RUN
            if (along / (SPLITS * STEP) % RUN == RUN - 1) EACH_SUM(i, j) END_RUN(Partial, earlier[i][j], sums[i][j]);
#endif
        }
#if RUN
        EACH_SUM(i, j) sums[i][j] += earlier[i][j];
#endif
#if STAYS_ON_TOP
        EACH_SUM(i, j) sums[i][j] *= factors[i];
#endif
#if K_LEFTOVER
        NO_UNROLL for (uint along = whole_steps_end + split * WIDTH; along < k; along += SPLITS * WIDTH)
            ADD_VECTORS(along, k - along, read_rhs(OPERAND(rhs), cols[j], along, k - along));
#endif

        Sums totals[M0][1];
        UNROLL for (int i = 0; i < M0; i++) totals[i][0] = across_lanes(sums[i]);

#if SPLITS > 1
        const uint item = get_local_id(0);
        UNROLL for (int i = 0; i < M0; i++) shared[item][i] = totals[i][0];
        barrier(CLK_LOCAL_MEM_FENCE);
        NO_UNROLL for (uint i = split; i < M0 && row + i < share.end_row; i += SPLITS) {
            Sums total = 0;
            NO_UNROLL for (int other = 0; other < SPLITS; other++) ADD_TO(LANES, total, shared[item - split + other][i]);
            if (col < sizes.n) finish_vector(EPILOGUE_ARGUMENTS &sizes, z, row + i, col, 0, total);
        }
#else
        NO_UNROLL for (uint out_row = row; out_row < MIN(row + M0, share.end_row) && col < sizes.n; out_row++) {
            finish_vector(EPILOGUE_ARGUMENTS &sizes, z, out_row, col, 0, totals[0][0]);
            MOVE_ROWS_UP(totals);
        }
#endif
    } while (ABREAST > 1 && (col += N0) < end_col);
    END_KERNEL;
}
