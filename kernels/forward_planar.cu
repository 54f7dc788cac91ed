// Forward for groups with few outputs and many positions, such as a depthwise convolution's.
//
// Lanes run along the rows, which are an image's pixels. A weight is the same for the whole warp,
// and its sign picks the end of x by address. The windows overlap in L1.
#include "common/forward_output.cuh"
#include "common/online_sums.cuh"
#include "common/warp_tiles.cuh"

namespace {

template <class Traits> struct Planar {
    using T = typename Traits::Real;
    static constexpr int ENDS = Traits::ENDS, ROWS = Traits::ROWS, DEPTH = Traits::DEPTH,
                         THREAD_ROWS = Traits::THREAD_ROWS;
    static_assert(ROWS == 32 * THREAD_ROWS && Traits::COLUMNS == 1, "a tile is one warp's");

    // A lane's operands for one step. Each x is the end that its sum reads.
    struct Step {
        T x[THREAD_ROWS][ENDS][DEPTH];
        Two<T> parameters[DEPTH];
    };

    const Problem& p;
    TileIndex tile;
    u32 last;
    Pixel corners[THREAD_ROWS];
    OnlineSums<T, ENDS> sums[THREAD_ROWS];

    INLINE u32 row(int r) const { return tile.row * ROWS + 32 * r + lane_in_warp(); }
    INLINE u32 channel_out() const { return tile.group * p.outputs + tile.column; }

    template <bool HALF> INLINE void load(u32 first, Step& step) const {
#pragma unroll
        for (int n = 0; n < DEPTH; ++n) {
            u32 index = channel_out() * p.inputs + min(first + n, last - 1);
            Two<T> parameters = {
                {element<T, HALF>(p, p.weight, index), element<T, HALF>(p, p.bias, index)}};
            step.parameters[n] =
                mirrored(p, first + n < last ? parameters : masked_parameters<T>(p));
        }
#pragma unroll
        for (int n = 0; n < DEPTH; ++n) {
            Pixel tap = pixel_of_input(p, tile.group, first + n);
            bool flips = !(step.parameters[n].of[0] > 0);
            Source ends[2] = {flips ? p.upper : p.lower, flips ? p.lower : p.upper};
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; ++r) {
                Pixel at = corners[r] + tap;
                bool exists = first + n < last & is_inside(p, at.y, at.x);
#pragma unroll
                for (int end = 0; end < ENDS; ++end)
                    step.x[r][end][n] = exists ? element<T, HALF>(p, ends[end], at.offset) : 0;
            }
        }
    }

    static INLINE void run(const Problem& p, const SplitK& k, const ForwardTargets& to) {
        TileIndex tile = tile_of_warp<Traits>(tiles_over(p.rows, ROWS), p.outputs, k.splits);
        if (tile.group >= p.groups) return;
        Planar warp = {p, tile, min((tile.split + 1) * k.length, p.inputs)};
        // Rows past the edge repeat the last one, and are never written.
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; ++r)
            warp.corners[r] = pixel_of_row(p, min(warp.row(r), p.rows - 1));
#pragma unroll 1
        for (u32 first = tile.split * k.length; first < warp.last; first += DEPTH) {
            Step step;
            if (is_half<T>(p.dtype)) warp.template load<true>(first, step);
            else warp.template load<false>(first, step);
#pragma unroll
            for (int r = 0; r < THREAD_ROWS; ++r)
                warp.sums[r].add(p, step.parameters,
                                 [&](int end, int n) { return step.x[r][end][n]; });
        }
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; ++r) {
            if (warp.row(r) >= p.rows) return;
            u32 entry = entry_of_row(p, warp.row(r)) + warp.channel_out() * p.positions.value;
            write_output(p, to, tile.split, entry, warp.sums[r].of);
        }
    }
};

} // namespace

#define FORWARD_PLANAR(name, ...) FORWARD_KERNEL(name, Planar, WarpTileTraits, __VA_ARGS__)
#include "common/table.cuh"
