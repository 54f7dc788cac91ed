// Forward for many rows or outputs, tiled like a matrix product. A convolution's windows are read
// as the tile is staged, as in an implicit GEMM.
//
// A block takes its inputs a chunk at a time, on the quickest path that is right for the chunk:
//
//   bounded   every |term / t| is known to be small. There is no shift, the bias becomes a factor,
//             and some exponentials are polynomials.
//   scaled    every |term / t| is moderate, so 1 / t can go into the weights. Each sum has a shift,
//             guessed from the first terms; if a sum overflows, the warp raises its shifts and
//             repeats the chunk.
//   shifted   the same for any ordinary operands, with each term exact until its shift is taken off.
//   scalar    infinite or huge operands, or NaN, a term at a time.
//
// A block that has left the bounded or the scaled path does not return to it.
#include "common/forward_output.cuh"
#include "common/polynomial.cuh"
#include "common/tiles.cuh"

namespace {

// The largest |term / t| on the bounded path. A sum of such powers cannot overflow, and whatever
// underflows beside them does not count.
constexpr float BOUND = 88;
// A bias / t under this masks its term on the bounded path, whatever w·x is.
constexpr float MASKING = -3 * BOUND;
// The largest |term / t| on the scaled path, which keeps its shares summing to 1.
constexpr float SCALED_BOUND = 1024;
// A shorter row's tolerance is too tight for the polynomial, or for rounding w / t at all.
constexpr u32 SHORTEST_POLYNOMIAL_ROW = 16, SHORTEST_SCALED_ROW = 4;
// A guess at the largest |x|, which saves most blocks from finding it.
constexpr float FIRST_X_LIMIT = 4;
// The bounded path adds this many terms before it adds their sum to the total.
constexpr int TERMS_PER_SUM = 64;
// How far an exponent may pass its shift. Its rounding grows with that, so `outward` allows less.
constexpr float HEADROOM = 112, OUTWARD_HEADROOM = 40;

// Spreads the polynomials evenly over a thread's sums.
__host__ __device__ constexpr int polynomials_among(int sums, int of_32) { return (sums * of_32 + 16) / 32; }
INLINE constexpr bool is_polynomial(int k, int of_32) { return polynomials_among(k + 1, of_32) > polynomials_among(k, of_32); }

// For each term on the bounded path.
template <class Traits> __host__ __device__ constexpr float hardware_exponentials() {
    return Traits::ENDS - polynomials_among(Traits::ENDS * Traits::THREAD_ROWS, Traits::POLYNOMIALS) / float(Traits::THREAD_ROWS);
}

template <class Traits> struct Forward {
    using T = typename Traits::Real;
    static constexpr int ENDS = Traits::ENDS, ROWS = Traits::ROWS, COLUMNS = Traits::COLUMNS;
    static constexpr int DEPTH = Traits::DEPTH, THREADS = Traits::THREADS, THREAD_ROWS = Traits::THREAD_ROWS;

    // A thread's rows come in fours, and its sums in the order [four][end][row].
    static constexpr int FOURS = THREAD_ROWS / 4, ROWS_PER_FOUR = 4 * Traits::ROW_GROUPS;
    static constexpr int SUMS = ENDS * THREAD_ROWS;
    // On the scaled path a polynomial needs clamps, so fewer pay.
    static constexpr int POLYNOMIALS = Traits::POLYNOMIALS, CLAMPED_POLYNOMIALS = POLYNOMIALS * 3 / 5;

    using Inputs = Stager<ROWS, DEPTH, THREADS>;
    static constexpr int COLUMN_LANES = THREADS / DEPTH, STAGED_COLUMNS = (COLUMNS + COLUMN_LANES - 1) / COLUMN_LANES;

    struct Chunk {
        RowValues<T, ENDS, ROWS, DEPTH> x;
        Two<T> parameters[DEPTH + 1][COLUMNS + 1]; // the hot loop reads one step ahead
    };
    struct Shared {
        union {
            Chunk chunk;
            Shifted<T> results[ENDS][ROWS_PER_FOUR][COLUMNS > 1 ? COLUMNS + 1 : 1];
        };
        Vector<T, 4> totals[SUMS / 4][THREADS]; // here, they leave the registers to the shifts
        alignas(16) u32 offsets[ROWS], ys[ROWS], xs[ROWS];
        float warp_peaks[THREADS / 32];
        TileIndex tile;
    };

    // A thread's part of a chunk, on its way from global to shared memory.
    struct Fetched {
        Raw<T> x[ENDS][Inputs::COUNT], weight[STAGED_COLUMNS], bias[STAGED_COLUMNS];
        bool has_input;
    };

    const Problem& p;
    Shared& shared;
    const TileIndex& tile; // in shared memory, to spare registers
    u32 thread;
    u32 first, last; // the inputs still to do
    float x_limit;   // at least every |x| in the chunk, on the bounded and scaled paths

    INLINE u32 own_column() const { return thread % COLUMNS; }
    INLINE u32 own_first_row() const { return thread / COLUMNS * 4; }
    INLINE u32 staged_column(int c) const { return c * COLUMN_LANES + thread / DEPTH; }
    INLINE bool stages_column(int c) const { return COLUMNS % COLUMN_LANES == 0 || staged_column(c) < COLUMNS; }
    INLINE T& total(u32 k) const { return shared.totals[k / 4][thread].of[k % 4]; }
    INLINE Inputs inputs() const { return Inputs::along(p.channel_stride > 1, thread); }
    INLINE u32 chunk_length() const { return min(last - first, DEPTH); }
    INLINE T scale() const { return fabs(inverse_temperature<T>(p)); }
    INLINE float headroom() const { return p.outward ? OUTWARD_HEADROOM : HEADROOM; }
    INLINE bool may_scale() const {
        return sizeof(T) == 4 && p.inputs >= (POLYNOMIALS ? SHORTEST_POLYNOMIAL_ROW : SHORTEST_SCALED_ROW);
    }

    // Rows and outputs past the edge repeat the last one, and are never written.
    INLINE void start(TileIndex index) {
        if (thread == 0) shared.tile = index;
        for (u32 r = thread; r < ROWS; r += THREADS) {
            Pixel corner = pixel_of_row(p, min(index.row * ROWS + r, p.rows - 1));
            shared.offsets[r] = corner.offset, shared.ys[r] = corner.y, shared.xs[r] = corner.x;
        }
        for (u32 c = thread; c < COLUMNS; c += THREADS) shared.chunk.parameters[DEPTH][c] = {};
        __syncthreads();
    }

    // Inputs past the edge repeat the last one too, and are masked as they are staged.
    template <bool HALF, bool PADDED> INLINE void fetch_as(u32 from, Fetched& next) const {
        using Run = Vector<u32, Inputs::RUN>;
        Pixel tap = pixel_of_input(p, tile.group, min(from + inputs().step, last - 1));
#pragma unroll
        for (int run = 0; run < Inputs::RUNS; ++run) {
            u32 row = inputs().first_row(run);
            Run offsets = Run::at(shared.offsets + row), ys = Run::at(shared.ys + row), xs = Run::at(shared.xs + row);
#pragma unroll
            for (int r = 0; r < Inputs::RUN; ++r) {
                bool inside = !PADDED || is_inside(p, ys.of[r] + tap.y, xs.of[r] + tap.x);
#pragma unroll
                for (int end = 0; end < ENDS; ++end) {
                    Raw<T>& x = next.x[end][run * Inputs::RUN + r];
                    x = {};
                    if (inside) x = Raw<T>::template load<HALF, !PADDED>(end == 0 ? p.lower : p.upper, offsets.of[r] + tap.offset);
                }
            }
        }
        u32 input = from + thread % DEPTH, group_start = tile.group * p.outputs * p.inputs;
        next.has_input = input < last;
#pragma unroll
        for (int c = 0; c < STAGED_COLUMNS; ++c) {
            u32 column = min(tile.column * COLUMNS + staged_column(c), p.outputs - 1);
            u32 index = group_start + min(input, last - 1) + column * p.inputs;
            next.weight[c] = Raw<T>::template load<HALF, true>(p.weight, index);
            next.bias[c] = Raw<T>::template load<HALF, true>(p.bias, index);
        }
    }

    INLINE void fetch(u32 from, Fetched& next) const {
        if (is_half<T>(p.dtype)) fetch_as<true, true>(from, next);
        else if (p.window.padding > 0) fetch_as<false, true>(from, next);
        else fetch_as<false, false>(from, next);
    }

    // Widens the chunk and stores its x. Returns this thread's largest |x|, or NaN if it has one.
    INLINE T stage_x(Fetched& chunk) {
        if (is_half<T>(p.dtype)) {
#pragma unroll
            for (int k = 0; k < ENDS * Inputs::COUNT; ++k) chunk.x[k % ENDS][k / ENDS].widen_half(p.dtype);
#pragma unroll
            for (int c = 0; c < STAGED_COLUMNS; ++c) chunk.weight[c].widen_half(p.dtype), chunk.bias[c].widen_half(p.dtype);
        }
        T peak = 0;
#pragma unroll
        for (int k = 0; k < ENDS * Inputs::RUNS; ++k) {
            int end = k % ENDS, run = k / ENDS;
            Vector<T, Inputs::RUN> x;
#pragma unroll
            for (int r = 0; r < Inputs::RUN; ++r) {
                x.of[r] = chunk.x[end][run * Inputs::RUN + r].bits;
                peak = max_or_nan(fabs(x.of[r]), peak);
            }
            x.at(shared.chunk.x.line(inputs().step, end) + inputs().first_row(run)) = x;
        }
        return peak;
    }

    // Calls `use(k, weight, x, second parameter)` for the thread's k-th sum, at each staged step.
    template <int UNROLL, class Use> INLINE void for_each_term(u32 count, Use use) {
        Two<T> next = shared.chunk.parameters[0][own_column()];
#pragma unroll 1
        for (u32 base = 0; base < count; base += UNROLL) {
#pragma unroll
            for (u32 u = 0; u < UNROLL; ++u) {
                Two<T> now = next;
                next = shared.chunk.parameters[base + u + 1][own_column()];
                u32 flip = ENDS == 2 && now.of[0] < 0;
#pragma unroll
                for (int k = 0; k < SUMS; k += 4) {
                    T* line = shared.chunk.x.line(base + u, k / 4 % ENDS ^ flip);
                    auto x = Vector<T, 4>::at(line + k / 4 / ENDS * ROWS_PER_FOUR + own_first_row());
#pragma unroll
                    for (int r = 0; r < 4; ++r) use(k + r, now.of[0], x.of[r], now.of[1]);
                }
            }
        }
    }

    // Stages (w·factor, bias·factor), or for the bounded path (w·factor, 2^(bias·factor)).
    template <bool BOUNDED> INLINE void stage_parameters(const Fetched& chunk, T factor) {
        T mask = chunk.has_input ? -0.0 : -infinity<T>();
#pragma unroll
        for (int c = 0; c < STAGED_COLUMNS; ++c) {
            if (!stages_column(c)) continue;
            T bias = fma(chunk.bias[c].bits, factor, mask);
            shared.chunk.parameters[thread % DEPTH][staged_column(c)] = {{chunk.weight[c].bits * factor, BOUNDED ? power_of_two(bias) : bias}};
        }
    }

    // Whether this thread's weights keep every |term / t| within the path's bound.
    template <bool BOUNDED> INLINE bool weights_fit(const Fetched& chunk) const {
        float inverse = inverse_temperature<float>(p);
        bool fit = true;
#pragma unroll
        for (int c = 0; c < STAGED_COLUMNS; ++c) {
            float weight = chunk.weight[c].bits * inverse, bias = chunk.bias[c].bits * inverse;
            float reach = fmaf(fabsf(weight), x_limit, BOUNDED && bias < MASKING ? 0 : fabsf(bias));
            fit &= reach <= (BOUNDED ? BOUND : SCALED_BOUND);
        }
        return fit;
    }

    // The largest `peak` in the block. NaN is largest.
    INLINE float block_peak(float peak) {
        for (int step = 16; step > 0; step /= 2) peak = max_or_nan(peak, __shfl_xor_sync(WHOLE_WARP, peak, step));
        if (thread % 32 == 0) shared.warp_peaks[thread / 32] = peak;
        __syncthreads();
#pragma unroll
        for (int warp = 0; warp < THREADS / 32; ++warp) peak = max_or_nan(peak, shared.warp_peaks[warp]);
        return peak;
    }

    // Stages the parameters over t, and returns whether the whole chunk fits the bounded path, or
    // else the scaled one. `x_limit` has slack, so that the block seldom has to find its largest |x|.
    template <bool BOUNDED> INLINE bool stage_scaled(const Fetched& chunk, float x_peak) {
        stage_parameters<BOUNDED>(chunk, inverse_temperature<T>(p));
        if (__syncthreads_and(x_peak <= x_limit & weights_fit<BOUNDED>(chunk))) return true;
        x_limit = block_peak(x_peak) * 1.125f;
        return __syncthreads_and(weights_fit<BOUNDED>(chunk));
    }

    // Stages the mirrored parameters, and returns whether the whole chunk is ordinary.
    INLINE bool stage_unscaled(const Fetched& chunk, T x_peak) {
        T limit = ordinary_limit<T>(p), sign = is_soft_minimum(p) ? -1 : 1;
        stage_parameters<false>(chunk, sign);
        bool ordinary = x_peak <= limit;
#pragma unroll
        for (int c = 0; c < STAGED_COLUMNS; ++c)
            ordinary &= fabs(chunk.weight[c].bits) <= limit & sign * chunk.bias[c].bits < infinity<T>();
        return __syncthreads_and(ordinary);
    }

    // Adds chunks to `totals`, with a shift of 0, for as long as they are bounded.
    INLINE void add_bounded_chunks(float (&totals)[SUMS]) {
        float sums[SUMS] = {};
        auto add_sums_to_totals = [&] {
#pragma unroll
            for (int k = 0; k < SUMS; ++k) {
                totals[k] = is_polynomial(k, POLYNOMIALS) ? fmaf(sums[k], POLYNOMIAL_SCALE, totals[k]) : totals[k] + sums[k];
                sums[k] = 0;
            }
        };
        Fetched chunk;
        fetch(first, chunk);
        for (u32 done = 0; first < last && stage_scaled<true>(chunk, stage_x(chunk)); first += DEPTH) {
            if (first + DEPTH < last) fetch(first + DEPTH, chunk);
            for_each_term<2>(chunk_length(), [&](int k, float weight, float x, float factor) {
                float power = is_polynomial(k, POLYNOMIALS) ? unscaled_polynomial_power(weight, x) : power_of_two(weight * x);
                sums[k] = fmaf(power, factor, sums[k]);
            });
            // While all of an output's terms are masked, it is the masked ones that count.
            if (__syncthreads_or(done == 0 && sums[0] == 0)) return;
            done += DEPTH;
            if (done % TERMS_PER_SUM == 0) add_sums_to_totals();
        }
        add_sums_to_totals();
    }

    // Raises the shifts to cover the first `count` staged inputs. Returns whether one rose so far
    // that its sum would have overflowed.
    INLINE bool raise_shifts(u32 count, bool scaled, T (&shifts)[SUMS]) {
        T peaks[SUMS];
#pragma unroll
        for (int k = 0; k < SUMS; ++k) peaks[k] = shifts[k];
        for_each_term<1>(count, [&](int k, T weight, T x, T bias) { peaks[k] = fmax(peaks[k], fma(weight, x, bias)); });
        T largest_rise = 0, to_exponent = scaled ? 1 : scale();
#pragma unroll
        for (int k = 0; k < SUMS; ++k) {
            largest_rise = fmax(largest_rise, peaks[k] - shifts[k]);
            // Catching up with the total too makes the next overflow less likely.
            if (sizeof(T) == 4 && scaled) peaks[k] = fmax(peaks[k], shifts[k] + quick_logarithm(total(k)));
            T rise = (peaks[k] - shifts[k]) * to_exponent;
            bool moves = rise > SHIFT_SLACK;
            total(k) = times_power(total(k), moves ? -rise : 0);
            shifts[k] = moves ? peaks[k] : shifts[k];
        }
        return largest_rise * to_exponent > headroom();
    }

    // The hot loops of the scaled and shifted paths. Returns whether a sum overflowed.
    INLINE bool sum_powers(u32 count, bool scaled, const T (&shifts)[SUMS], T (&sums)[SUMS]) {
#pragma unroll
        for (int k = 0; k < SUMS; ++k) sums[k] = 0;
        if (sizeof(T) == 4 && scaled) {
            for_each_term<2>(count, [&](int k, T weight, T x, T bias) {
                float exponent = fma(weight, x, bias) - shifts[k];
                if (!is_polynomial(k, CLAMPED_POLYNOMIALS)) sums[k] += power_of_two(exponent);
                else sums[k] += polynomial_power_of_two(fminf(fmaxf(exponent, -POLYNOMIAL_RANGE), POLYNOMIAL_RANGE));
            });
        } else {
            for_each_term<1>(count, [&](int k, T weight, T x, T bias) {
                sums[k] += power_of_number((fma(weight, x, bias) - shifts[k]) * scale());
            });
        }
        T largest = 0;
#pragma unroll
        for (int k = 0; k < SUMS; ++k) largest = fmax(largest, sums[k]);
        return largest > power_of_two(headroom());
    }

    // Adds the staged chunk, after raising the shifts over all of it if `scan`. Returns whether the
    // next chunk should be scanned: with terms so spread out, that is cheaper than overflowing.
    INLINE bool add_shifted_chunk(bool scan, bool scaled, T (&shifts)[SUMS]) {
        T sums[SUMS];
        u32 count = chunk_length(), scanned = scan;
        bool spread_out = false;
        for (;; scanned = true) {
            // The optimiser would otherwise copy the loops for the retry.
            hide(count), hide(scanned);
            if (scanned) spread_out = __any_sync(WHOLE_WARP, raise_shifts(count, scaled, shifts));
            if (!__any_sync(WHOLE_WARP, sum_powers(count, scaled, shifts, sums)) || scanned) break;
        }
#pragma unroll
        for (int k = 0; k < SUMS; ++k) total(k) += sums[k];
        return spread_out;
    }

    INLINE void add_scalar_chunk(T (&shifts)[SUMS]) {
#pragma unroll 1
        for (u32 k = 0; k < SUMS; ++k) {
            u32 end = k / 4 % ENDS, row = k / 4 / ENDS * ROWS_PER_FOUR + own_first_row() + k % 4;
            RunningSum<T> running = {shifts[0], {total(k)}};
#pragma unroll 1
            for (u32 step = 0; step < chunk_length(); ++step) {
                Two<T> parameters = shared.chunk.parameters[step][own_column()];
                T x = shared.chunk.x.line(step, end ^ (ENDS == 2 && parameters.of[0] < 0))[row];
                running.add_term(term_of(p, parameters.of[0], x, parameters.of[1], end == 0), scale());
            }
            shifts[0] = running.shift, total(k) = running.sum.value;
            rotate(shifts);
        }
    }

    // Adds the chunks that the bounded path left. `started` says that it added some.
    INLINE void add_other_chunks(bool started, T (&shifts)[SUMS]) {
        // The scaled path's rounding is relative to the operands, and `outward` needs it relative to y.
        bool scaled = may_scale() && !p.outward;
        auto leave_scaled_path = [&] {
#pragma unroll
            for (int k = 0; k < SUMS; ++k) shifts[k] *= started ? fabs(temperature<T>(p)) : 1;
        };
        for (bool scan = true; first < last; first += DEPTH, started = true) {
            hide(thread);
            // There are no registers left in which to fetch ahead.
            Fetched chunk;
            fetch(first, chunk);
            __syncthreads();
            T x_peak = stage_x(chunk);
            if (scaled && !(scaled = stage_scaled<false>(chunk, x_peak))) leave_scaled_path();
            bool ordinary = scaled || stage_unscaled(chunk, x_peak);
            if (ordinary) scan = add_shifted_chunk(scan, scaled, shifts);
            else add_scalar_chunk(shifts);
        }
        if (scaled) leave_scaled_path();
    }

    // Passes the sums through shared memory, so that lanes write along the output's contiguous axis.
    INLINE void write(const ForwardTargets& to, const T (&shifts)[SUMS]) {
#pragma unroll 1
        for (u32 four = 0; four < FOURS; ++four) {
            __syncthreads();
#pragma unroll
            for (int k = 0; k < SUMS; ++k)
                if (k / 4 / ENDS == four)
                    shared.results[k / 4 % ENDS][own_first_row() + k % 4][own_column()] = {shifts[k], total(k)};
            __syncthreads();
#pragma unroll 1
            for (u32 n = thread; n < 4 * THREADS; n += THREADS) {
                bool along_rows = p.positions.value > 1;
                u32 r = along_rows ? n % ROWS_PER_FOUR : n / COLUMNS, c = along_rows ? n / ROWS_PER_FOUR : n % COLUMNS;
                u32 row = tile.row * ROWS + four * ROWS_PER_FOUR + r, column = tile.column * COLUMNS + c;
                if (row >= p.rows || column >= p.outputs) continue;
                Shifted<T> sums[ENDS];
#pragma unroll
                for (int end = 0; end < ENDS; ++end) sums[end] = shared.results[end][r][c];
                u32 entry = entry_of_row(p, row) + (tile.group * p.outputs + column) * p.positions.value;
                write_output(p, to, tile.split, entry, sums);
            }
        }
    }

    static INLINE void run(const Problem& p, const SplitK& k, const ForwardTargets& to) {
        Shared& shared = shared_memory<Shared, Traits::SHARED_BYTES>();
        TileIndex tile = tile_of_block(tiles_over(p.rows, ROWS), tiles_over(p.outputs, COLUMNS), k.splits);
        u32 last = min((tile.split + 1) * k.length, p.inputs);
        Forward block = {p, shared, shared.tile, threadIdx.x, tile.split * k.length, last, FIRST_X_LIMIT};
        block.start(tile);
        T totals[SUMS] = {}, shifts[SUMS];
        if constexpr (sizeof(T) == 4)
            if (block.may_scale()) block.add_bounded_chunks(totals);
        hide(block.thread);
        u32 begin = shared.tile.split * k.length;
#pragma unroll
        for (int n = 0; n < SUMS; ++n) block.total(n) = totals[n], shifts[n] = block.first == begin ? -Limits<T>::MAX : 0;
        if (block.first < last) block.add_other_chunks(block.first > begin, shifts);
        hide(block.thread);
        block.write(to, shifts);
    }
};

} // namespace

#define FORWARD(name, ...)                                                                         \
    using name##_traits = TileTraits<__VA_ARGS__>;                                                 \
    TILE_KERNEL(name##_traits) name(Problem p, SplitK k, ForwardTargets to) {                      \
        Forward<name##_traits>::run(p, k, to);                                                     \
    }                                                                                              \
    OPCODES_PER_TERM(name, "MUFU.EX2", hardware_exponentials<name##_traits>(), name##_traits::SHARED_BYTES)
#define BACKWARD(...)
#include "table.def"
