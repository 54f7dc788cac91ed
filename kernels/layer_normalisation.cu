// Centring and batch normalisation, with an optional ReLU.
//
// A block takes `lanes` neighbouring channels and one of `slices` shares of their elements. With
// several slices, a first kernel leaves each one's sums in `partials`. With one, a pass is a single
// launch. Sums are in f64 and in a fixed order.
#include "common/layers.cuh"

using Normalisation = NormalisationArguments;

namespace layers {

constexpr u32 TRAINING = 1, RELU = 2;

struct Sums {
    double first, second;
};

// One thread's share of one channel.
template <class T> struct Worker {
    const Normalisation& p;
    const T* x;
    u32 channel, slice, rank, workers, part_len;
    bool active;

    INLINE Worker(const Normalisation& p) : p(p), x(static_cast<const T*>(p.x)) {
        channel = blockIdx.x / p.slices * p.lanes + threadIdx.x % p.lanes;
        slice = blockIdx.x % p.slices;
        rank = threadIdx.x / p.lanes;
        workers = BLOCK / p.lanes;
        part_len = p.batch * p.channels * p.positions;
        // A thread past the last channel still joins the barriers.
        active = channel < p.channels;
        channel = min(channel, p.channels - 1);
    }

    INLINE bool leads_slice() const { return active && rank == 0; }
    INLINE bool leads_channel() const { return leads_slice() && slice == 0; }
    INLINE double count() const { return double(p.batch * p.positions); }

    INLINE T parameter(const void* vector, T absent) const {
        return element_or(static_cast<const T*>(vector), channel, absent);
    }

    INLINE T read(u32 part, u32 at) const { return __ldg(x + part * part_len + at); }

    INLINE double centre(u32 at) const {
        return 0.5 * double(read(0, at)) + 0.5 * double(read(p.ends - 1, at));
    }

    // Visits the offset, within one part, of each of this thread's elements.
    template <class Visit> INLINE void for_each(Visit visit) const {
        u32 items = active ? p.batch * p.positions : 0;
#pragma unroll 1
        for (u32 item = slice * workers + rank; item < items; item += p.slices * workers) {
            visit((item / p.positions * p.channels + channel) * p.positions + item % p.positions);
        }
    }

    INLINE Sums total(Sums sums) const {
        double first = block_sum(sums.first, p.lanes);
        return {first, block_sum(sums.second, p.lanes)};
    }

    INLINE void leave(Sums sums, Sums* partials) const {
        sums = total(sums);
        if (leads_slice()) partials[channel * p.slices + slice] = sums;
    }

    INLINE Sums collect(const Sums* partials) const {
        Sums sums = {0, 0};
        for (u32 k = rank; k < p.slices; k += workers) {
            sums.first += partials[channel * p.slices + k].first;
            sums.second += partials[channel * p.slices + k].second;
        }
        return sums;
    }

    // Moments are measured from here, so that a large mean does not cancel the variance.
    INLINE double pivot() const { return centre(channel * p.positions); }

    INLINE Sums moments() const {
        Sums sums = {0, 0};
        double origin = pivot();
        for_each([&](u32 at) {
            double offset = centre(at) - origin;
            sums.first += offset;
            sums.second += offset * offset;
        });
        return sums;
    }
};

// The affine map of one channel.
template <class T> struct Channel {
    T mean, weight, scale, shift;
    bool swaps, relu;

    INLINE Channel(const Worker<T>& w, T mean, T reciprocal) : mean(mean) {
        weight = w.parameter(w.p.weight, 1);
        scale = weight * reciprocal;
        shift = w.parameter(w.p.bias, 0);
        swaps = weight < 0 && w.p.ends == 2;
        relu = w.p.flags & RELU;
    }

    INLINE Channel(const Worker<T>& w, const T* statistics)
        : Channel(w, statistics[w.channel], statistics[w.p.channels + w.channel]) {}

    // The part of y that a part of x goes to. A negative weight swaps the ends.
    INLINE u32 target(u32 part) const { return swaps && part < 2 ? 1 - part : part; }
    INLINE T centred(T x) const { return weight == 0 ? unless_infinite(x - mean) : x - mean; }
    INLINE T apply(T x) const { return fma(centred(x), scale, shift); }
    INLINE T gated(T x, T grad) const { return relu && apply(x) < 0 ? T(0) : grad; }
};

// Calls `body` with each part. Unrolled, so that the parts' loads overlap.
template <class Body> INLINE void for_each_part(const Normalisation& p, Body body) {
    if (p.parts == 2) {
        body(0), body(1);
    } else {
#pragma unroll 1
        for (u32 part = 0; part < p.parts; ++part) body(part);
    }
}

// Moves the running mean and variance by one batch.
template <class T> INLINE void blend(T& mean, T& variance, Sums batch, double momentum) {
    if (momentum == 0 || !is_finite(T(batch.first)) || !is_finite(T(batch.second))) return;
    bool fresh = (mean == 0 && variance == 1) || !is_finite(mean) || !is_finite(variance);
    mean = fresh ? batch.first : (1 - momentum) * mean + momentum * batch.first;
    variance = fresh ? batch.second : (1 - momentum) * variance + momentum * batch.second;
}

template <class T> INLINE void channel_moments(const Normalisation& p, Sums* partials) {
    Worker<T> w(p);
    w.leave(w.moments(), partials);
}

template <class T>
INLINE void normalise(const Normalisation& p, const Sums* partials, T* y, T* statistics) {
    Worker<T> w(p);
    T running_mean = w.parameter(p.mean, 0), running_variance = w.parameter(p.variance, 1);
    double mean = running_mean, variance = running_variance;
    if (p.flags & TRAINING) {
        Sums sums = w.total(p.slices == 1 ? w.moments() : w.collect(partials));
        double offset = sums.first / w.count();
        mean = w.pivot() + offset;
        variance = max_or_nan(sums.second / w.count() - offset * offset, 0.0);
        double unbiased = p.variance ? variance * w.count() / fmax(w.count() - 1, 1.0) : 1;
        blend(running_mean, running_variance, {mean, unbiased}, p.momentum);
    }
    T reciprocal = p.variance ? 1 / sqrt(variance + p.eps) : 1;
    if (w.leads_channel()) {
        statistics[w.channel] = mean;
        statistics[p.channels + w.channel] = reciprocal;
        statistics[2 * p.channels + w.channel] = running_mean;
        statistics[3 * p.channels + w.channel] = running_variance;
    }
    Channel<T> channel(w, T(mean), reciprocal);
    w.for_each([&](u32 at) {
        for_each_part(p, [&](u32 part) {
            T x = w.read(part, at), value = channel.apply(x);
            T size = fabs(channel.centred(x)) * (fabs(channel.scale) + SIZE_FLOOR<T>);
            T error = rounding_error(size + fabs(channel.shift), p.slack);
            value += channel.target(part) == 0 ? -error : error;
            y[channel.target(part) * w.part_len + at] = channel.relu && value < 0 ? T(0) : value;
        });
    });
}

// The sums of the gradient before the ReLU, and of its product with x − mean.
template <class T>
INLINE Sums gradient_sums(const Worker<T>& w, const Channel<T>& channel, const T* grad) {
    Sums sums = {0, 0};
    w.for_each([&](u32 at) {
        for_each_part(w.p, [&](u32 part) {
            T x = w.read(part, at);
            double gated = channel.gated(x, __ldg(grad + channel.target(part) * w.part_len + at));
            sums.first += gated;
            sums.second += gated * double(unless_infinite(x - channel.mean));
        });
    });
    return sums;
}

template <class T>
INLINE void channel_gradients(const Normalisation& p, const T* statistics, const T* grad,
                              Sums* partials) {
    Worker<T> w(p);
    w.leave(gradient_sums(w, Channel<T>(w, statistics), grad), partials);
}

template <class T>
INLINE void normalise_backward(const Normalisation& p, const T* statistics, const T* grad,
                               const Sums* partials, T* grad_x, T* grad_weight, T* grad_bias) {
    Worker<T> w(p);
    Channel<T> channel(w, statistics);
    Sums sums = w.total(p.slices == 1 ? gradient_sums(w, channel, grad) : w.collect(partials));
    double reciprocal = statistics[p.channels + w.channel];
    if (w.leads_channel()) {
        grad_weight[w.channel] = sums.second * reciprocal;
        grad_bias[w.channel] = sums.first;
    }
    // Through the batch's statistics, each end gets constant + slope·(centre − mean).
    double factor = -double(channel.scale) / (w.count() * p.ends);
    T constant = factor * sums.first;
    T slope = p.variance ? factor * sums.second * reciprocal * reciprocal : 0;
    w.for_each([&](u32 at) {
        T centre = T(0.5) * w.read(0, at) + T(0.5) * w.read(p.ends - 1, at);
        T shared = p.flags & TRAINING ? constant + slope * (centre - channel.mean) : T(0);
        for_each_part(p, [&](u32 part) {
            T incoming = __ldg(grad + channel.target(part) * w.part_len + at);
            T direct = channel.scale * channel.gated(w.read(part, at), incoming);
            grad_x[part * w.part_len + at] = part < p.ends ? direct + shared : direct;
        });
    });
}

} // namespace layers

using layers::Sums;

LAYER_KERNEL(channel_moments, (Normalisation p, Sums* partials), (p, partials))
LAYER_KERNEL(normalise, (Normalisation p, const Sums* partials, T* __restrict__ y, T* statistics),
             (p, partials, y, statistics))
LAYER_KERNEL(channel_gradients,
             (Normalisation p, const T* statistics, const T* grad, Sums* partials),
             (p, statistics, grad, partials))
LAYER_KERNEL(normalise_backward,
             (Normalisation p, const T* statistics, const T* grad, const Sums* partials,
              T* __restrict__ grad_x, T* grad_weight, T* grad_bias),
             (p, statistics, grad, partials, grad_x, grad_weight, grad_bias))
