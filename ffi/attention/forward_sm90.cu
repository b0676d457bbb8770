// Attention on Hopper, with TMA loads and wgmma. pipeline_sm90.cuh has the division of the work.
//
// The tensor cores must not wait for the softmax. Small heads leave registers for two pipelines to a block:
// while one of their four warpgroups multiplies, the others are in their softmax. Large heads have one
// pipeline, whose warpgroups each overlap a step's softmax with the product of the step before.
#include "attention/online_softmax.cuh"
#include "attention/pipeline_sm90.cuh"

namespace jax_ops {
namespace {

template <int kHeadSize, int kPipelineCount, int kKeysToAStep, int kJobs, int kSlots>
struct Shape {
  static constexpr int kSize = kHeadSize, kPipelines = kPipelineCount, kStep = kKeysToAStep;
  static constexpr bool kOverlaps = kPipelines == 1;
  static constexpr int kConsumers = 2 * kPipelines * kWarpgroup;
  static constexpr int kConsumerRegisters = kOverlaps ? 240 : 112, kProducerRegisters = kOverlaps ? 24 : 32;
  // With the overlap, keys are free a step sooner than values, so each have a slot of their own.
  static constexpr int kSlotsToAStep = kOverlaps ? 2 : 1;

  using Queries = SharedTile<kTileRows, kSize>;
  using Keys = SharedTile<kStep, kSize>;
  using Pipe = Pipeline<Queries[2], kJobs, Keys[2 / kSlotsToAStep], kSlots>;
};

template <int kSize>
using ShapeFor = std::conditional_t<
    kSize == 32, Shape<32, 2, 64, 4, 10>,
    std::conditional_t<kSize == 64, Shape<64, 2, 64, 2, 5>,
                       std::conditional_t<kSize == 128, Shape<128, 1, 128, 2, 5>, Shape<256, 1, 64, 1, 5>>>>;

struct Maps {
  CUtensorMap q, k, v;
  Eviction eviction;
};

// Under ALiBi a causal query's scores are highest at its last keys. Begun there, the softmax need not chase
// them.
template <bool kIsPlain>
__device__ bool Descends(const Attention& op) {
  return !kIsPlain && op.variant.slopes;
}

template <class S, bool kIsPlain>
__device__ void Produce(typename S::Pipe& pipeline, int place, const Attention& op, const WorkList& work,
                        const Maps& maps) {
  Producer producer(pipeline);
  work.ForEachItem<S::kStep, S::kOverlaps>(place, gridDim.x * S::kPipelines, [&](const Item<S::kStep>& item) {
    producer.SendJobs(item, work, [&](const Job& job, int side, auto& queries, Barrier& full) {
      LoadTile(queries[side], maps.q, full, job.first_row, job.rows, job.head, op.head_size, maps.eviction);
      return LoadedBytes(queries[side], op.head_size);
    });
    const int begin = item.tile.first_other + item.visits.begin, end = begin + item.visits.size();
    const int steps = CeilDiv(item.visits.size(), S::kStep);
    const auto ordered = [&](int i, int count) { return Descends<kIsPlain>(op) ? count - 1 - i : i; };
    for (int stream = 0; stream < item.streams; ++stream) {
      const int head = item.visited_head + ordered(stream, item.streams);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int row = begin + ordered(step, steps) * S::kStep;
        const auto load = [&](auto& tile, const CUtensorMap& map, Barrier& full) {
          LoadTile(tile, map, full, row, end - row, head, op.head_size, maps.eviction);
          return LoadedBytes(tile, op.head_size);
        };
        if constexpr (S::kOverlaps) {
          producer.SendSlot([&](auto& slot, Barrier& full) { return load(slot[0], maps.k, full); });
          producer.SendSlot([&](auto& slot, Barrier& full) { return load(slot[0], maps.v, full); });
        } else {
          producer.SendSlot([&](auto& slot, Barrier& full) {
            return load(slot[0], maps.k, full) + load(slot[1], maps.v, full);
          });
        }
      }
    }
  });
  producer.SendEnd();
}

template <class T, class S, class Softmax>
__device__ void TakeStepsInTurn(Consumer<typename S::Pipe>& stream, Softmax& softmax,
                                typename S::Queries& queries, Patch patch, int steps, bool has_queries) {
  for (int step = 0; step < steps; ++step, patch.first += softmax.descends() ? -S::kStep : S::kStep) {
    const int slot = stream.Take();
    Fragment<S::kStep / 8> scores;
    StartMultiplying<T>(scores, queries, stream[slot][0]);
    AwaitProducts(scores);
    Factors<S::kStep / 8> weights;
    if (has_queries) {
      softmax.Step(weights, scores, patch, step == 0);
      softmax.Rescale();
    }
    StartAccumulating<T>(softmax.out, weights, stream[slot][1]);
    AwaitProducts(softmax.out);
    stream.Release(slot);
  }
}

template <class T, class S, class Softmax>
__device__ void TakeStepsOverlapped(Consumer<typename S::Pipe>& stream, Softmax& softmax,
                                    typename S::Queries& queries, const Destination& rows, Patch patch,
                                    int steps) {
  Fragment<S::kStep / 8> scores;
  Factors<S::kStep / 8> weights;
  int keys = stream.Take();
  StartMultiplying<T>(scores, queries, stream[keys][0]);
  softmax.Begin(rows);
  AwaitProducts(scores);
  stream.Release(keys);
  softmax.Step(weights, scores, patch, true);

  // ptxas would drop a plain copy of the weights, and then serialise wgmma. Unrolling avoids the copy, but
  // overflows the instruction cache.
  const uint32_t opaque_zero = steps >> 30;
#pragma unroll 1
  for (int step = 1; step < steps; ++step) {
    const int values = stream.Take();
    keys = stream.Take();
    StartMultiplying<T>(scores, queries, stream[keys][0]);
    StartAccumulating<T>(softmax.out, weights, stream[values][0]);
    AwaitProducts<1>(scores);
    stream.Release(keys);
    patch.first += softmax.descends() ? -S::kStep : S::kStep;
    Factors<S::kStep / 8> next_weights;
    softmax.Step(next_weights, scores, patch, false);
    AwaitProducts(softmax.out, weights, next_weights);
    stream.Release(values);
    softmax.Rescale();
#pragma unroll
    for (int i = 0; i < S::kStep / 4; ++i) weights[i / 4][i % 4] = next_weights[i / 4][i % 4] + opaque_zero;
  }

  const int values = stream.Take();
  StartAccumulating<T>(softmax.out, weights, stream[values][0]);
  AwaitProducts(softmax.out, weights);
  stream.Release(values);
}

template <class T, class S, bool kIsPlain>
__device__ void Consume(typename S::Pipe& pipeline, int warp, const Attention& op) {
  const int side = warp / 4 % 2;
  const bool descends = Descends<kIsPlain>(op);
  Consumer stream(pipeline, side);
  while (stream.AwaitJob()) {
    const Job& job = stream.job();
    const int rows = Uniform(job.rows), steps = Uniform(job.steps);
    // A warp always runs on the same scheduler. So that short sequences do not all load the first two, the
    // second warpgroup moves them to its last two warps; its first two then multiply rows that nobody needs.
    const int shift = !S::kOverlaps && side == 1 && rows <= kTileRows / 2 ? kTileRows / 2 : 0;
    const bool has_queries = static_cast<unsigned>(warp % 4 * 16 - shift) < rows;
    auto& queries =
        *reinterpret_cast<typename S::Queries*>(stream.own()[side].bytes - shift * S::Queries::kRowBytes);
    const auto destination = [&] { return Destination{job.first_row - shift, rows + shift, job.head}; };
    const int first_key = Uniform(job.patch.first) + (descends ? (steps - 1) * S::kStep : 0);
    const Patch patch{Uniform(job.patch.position) - shift, first_key, Uniform(job.patch.end)};
    OnlineSoftmax<T, S::kSize, kIsPlain> softmax(op, descends);

    stream.Pass(Uniform(descends ? job.steps_after : job.steps_before) * S::kSlotsToAStep);
    if constexpr (S::kOverlaps) {
      if (steps > 0) TakeStepsOverlapped<T, S>(stream, softmax, queries, destination(), patch, steps);
    } else {
      softmax.Begin(destination());
      TakeStepsInTurn<T, S>(stream, softmax, queries, patch, steps, has_queries);
    }
    if (has_queries) softmax.template Write<false, true>(destination(), job.is_padding, queries);
    const int steps_after = Uniform(descends ? job.steps_before : job.steps_after);
    stream.FinishJob();
    stream.Pass(steps_after * S::kSlotsToAStep);
  }
}

template <class T, class S, bool kIsPlain>
__global__ void __launch_bounds__(S::kConsumers + kWarpgroup, 1)
    HopperAttention(const __grid_constant__ Attention op, const __grid_constant__ WorkList work,
                    const __grid_constant__ Maps maps) {
  AdmitSuccessor();
  auto* pipelines = SharedStorage<typename S::Pipe>();
  const int warp = UniformWarp();
  if (warp < S::kPipelines) pipelines[warp].Init();
  if (threadIdx.x == S::kConsumers) PrefetchMap(maps.q), PrefetchMap(maps.k), PrefetchMap(maps.v);
  ClearUnloadedPanels<S::kSize>(pipelines->tiles, op.head_size);
  __syncthreads();

  if (const int index = warp - S::kConsumers / 32; index >= 0) {
    ShrinkRegisters<S::kProducerRegisters>();
    if (index < S::kPipelines)
      Produce<S, kIsPlain>(pipelines[index], index * gridDim.x + blockIdx.x, op, work, maps);
  } else {
    GrowRegisters<S::kConsumerRegisters>();
    Consume<T, S, kIsPlain>(pipelines[warp / 8], warp, op);
  }
}

template <class T, class S>
void Attend(Cuda cuda, const Attention& op) {
  const WorkList work{
      Schedule(op.schedule), {op.heads, op.group}, op.variant.window, S::kOverlaps ? op.counter : nullptr};
  if (work.counter) {
    cuda.Fill(work.counter, 0, sizeof(int));
    cuda.chained = false;  // a launch can only be chained to a kernel
  }
  // In a chain no later kernel reads the projection, and the tiles of a short sequence read it all at once.
  const bool is_last_use = cuda.chained && op.layout.key_rows() <= 4 * int64_t{kTileRows} * op.layout.size();
  const Maps maps{TileMap<typename S::Queries>(op.q, op.heads, op.layout.query_rows()),
                  TileMap<typename S::Keys>(op.k, op.heads / op.group, op.layout.key_rows()),
                  TileMap<typename S::Keys>(op.v, op.heads / op.group, op.layout.key_rows()),
                  is_last_use ? Eviction::kFirst : Eviction::kNormal};
  const Grid grid{std::min<int64_t>(work.most_items(), cuda.multiprocessors), S::kConsumers + kWarpgroup,
                  S::kPipelines * sizeof(typename S::Pipe)};
  Launch(cuda, IsPlain(op) ? HopperAttention<T, S, true> : HopperAttention<T, S, false>, grid, op, work,
         maps);
}

}  // namespace

void AttendOnHopper(const Cuda& cuda, const Attention& op) {
  DispatchHalf(op.q.buffer, [&]<class T> {
    DispatchAtLeast<32, 64, 128, 256>(op.head_size, [&]<int kSize> { Attend<T, ShapeFor<kSize>>(cuda, op); });
  });
}

}  // namespace jax_ops
