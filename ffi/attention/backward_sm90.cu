// Attention's gradients on Hopper, with TMA loads and wgmma. pipeline_sm90.cuh has the division of the work,
// and score_gradients.cuh the arithmetic. While one side forms dS, the other has the tensor cores.
#include "attention/pipeline_sm90.cuh"
#include "attention/score_gradients.cuh"

namespace jax_ops {
namespace {

constexpr int kConsumers = 2 * kWarpgroup;

template <int kHeadSize, bool kIsPlainScoring>
struct Shape {
  static constexpr int kSize = kHeadSize;
  static constexpr bool kIsPlain = kIsPlainScoring;
  static constexpr int kStep = kSize == 64 && kIsPlain ? 128 : 64;  // visited rows; as the registers allow
  // d_k and d_v of the largest heads would fill all registers, so there each side sums half of the columns.
  static constexpr bool kByColumns = kSize > 128;
  static constexpr int kColumns = kByColumns ? kSize / 2 : kSize;

  using Own = SharedTile<kTileRows, kSize>;
  using Visited = SharedTile<kStep, kSize>;
  // As many as shared memory holds.
  static constexpr int kJobs = kByColumns ? 1 : kSize == 128 || kIsPlain ? 2 : 3;
  static constexpr int kSlots = kByColumns ? 2 : kSize == 128 ? 3 : kIsPlain ? 4 : 7;
  using Pipe = Pipeline<Own[kByColumns ? 1 : 2][2], kJobs, Visited[2], kSlots, /*kThreadsReadSlots=*/true>;

  // A job's first slot by query holds each side's rows of `out`.
  __device__ static Own& OutIn(Visited (&slot)[2], int side) {
    return reinterpret_cast<Own*>(slot)[kByColumns ? 0 : side];
  }
};

template <class S>
struct Storage {
  alignas(16) char pipeline[offsetof(typename S::Pipe, ring) + sizeof(S::Pipe::ring)];
  VisitedStates<S::kStep> states[S::kSlots];

  __device__ typename S::Pipe& pipe() { return reinterpret_cast<typename S::Pipe&>(pipeline); }
};

struct Maps {
  CUtensorMap own[2], visited[2], out;
};

template <class S, bool kByKey>
__device__ void Produce(Storage<S>& shared, const AttentionBackward& op, const WorkList& work,
                        const Maps& maps) {
  Producer producer(shared.pipe());
  const auto load = [&](auto& tile, const CUtensorMap& map, Barrier& full, int first_row, int rows,
                        int head) {
    LoadTile(tile, map, full, first_row, rows, head, op.head_size);
    return LoadedBytes(tile, op.head_size);
  };
  work.ForEachItem<S::kStep, true>(blockIdx.x, gridDim.x, [&](const Item<S::kStep>& item) {
    producer.SendJobs(item, work, [&](const Job& job, int side, auto& own, Barrier& full) {
      if (S::kByColumns && side > 0) return 0;
      return load(own[side][0], maps.own[0], full, job.first_row, job.rows, job.head) +
             load(own[side][1], maps.own[1], full, job.first_row, job.rows, job.head);
    });
    if (item.visits.size() == 0) return;
    if constexpr (!kByKey) {
      producer.SendSlot([&](auto& slot, Barrier& full) {
        int bytes = 0;
#pragma unroll
        for (int side = 0; side < (S::kByColumns ? 1 : 2); ++side) {
          const Job job = item.JobOf(side, work.sharing, work.window);
          if (job.rows > 0)
            bytes += load(S::OutIn(slot, side), maps.out, full, job.first_row, job.rows, job.head);
        }
        return bytes;
      });
    }
    const int begin = item.tile.first_other + item.visits.begin, end = begin + item.visits.size();
    for (int member = 0; member < (kByKey ? op.group : 1); ++member) {
      for (int stream = 0; stream < item.streams; ++stream) {
        const int head = kByKey ? (item.head + stream) * op.group + member : item.visited_head + stream;
#pragma unroll 1
        for (int row = begin; row < end; row += S::kStep) {
          const int slot = producer.SendSlot([&](auto& tiles, Barrier& full) {
            return load(tiles[0], maps.visited[0], full, row, end - row, head) +
                   load(tiles[1], maps.visited[1], full, row, end - row, head);
          });
          if constexpr (kByKey) {
            shared.states[slot].template CopyAsync<32>(op, head, row, end - row, threadIdx.x % 32);
            shared.pipe().ring.full[slot].ArriveAfterCopies();
          }
        }
      }
    }
  });
  producer.SendEnd();
  AwaitCopies();
}

__device__ Patch UniformPatch(const Job& job) {
  return {Uniform(job.patch.position), Uniform(job.patch.first), Uniform(job.patch.end)};
}

template <class T, class S>
__device__ void ConsumeByQuery(Storage<S>& shared, int side, const AttentionBackward& op) {
  constexpr int kBlocks = S::kStep / 8;
  const int first_column = S::kByColumns ? side * S::kColumns : 0;
  Consumer stream(shared.pipe(), side);
  while (stream.AwaitJob()) {
    const Job& job = stream.job();
    auto& [q, d_out] = stream.own()[S::kByColumns ? 0 : side];
    const auto rows = [&](int count) { return Destination{job.first_row, count, job.head, first_column}; };
    const int queries = job.is_padding ? 0 : job.rows, steps = Uniform(job.steps);

    GradientsByQuery<kBlocks, S::kIsPlain> gradients(op, rows(queries), first_column == 0);
    float2 products = {};
    if (Uniform(job.has_stream())) {
      const int slot = stream.Take();
      products = RowProducts<T>(d_out, S::OutIn(stream[slot], side));
      FenceBeforeAsyncAccess();  // an arrival alone can overtake those loads, and TMA then refills the slot
      stream.Release(slot);
    }
    gradients.Begin(rows(queries), products);
    Fragment<S::kColumns / 8> d_q = {};

    stream.Pass(Uniform(job.steps_before));
    Patch patch = UniformPatch(job);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, patch.first += S::kStep) {
      const int slot = stream.Take();
      auto& [k, v] = stream[slot];
      Fragment<kBlocks> scores, d_scores;
      StartMultiplying<T>(scores, q, k);
      StartMultiplying<T>(d_scores, d_out, v);
      AwaitProducts(scores, d_scores);
      Factors<kBlocks> factors;
      const auto accumulate = [&] { StartAccumulating<T>(d_q, factors, stream[slot][0], first_column); };
      gradients.template Step<T>(factors, scores, d_scores, patch, step == steps - 1, accumulate);
      AwaitProducts(d_q, factors);
      stream.Release(slot);
    }

    gradients.Finish(rows(queries));
    if (S::kByColumns) stream.AwaitOtherSide();  // which reads the same own tiles
    StoreRows<T, false>(d_q, {op.variant.scale, op.variant.scale}, q, op.d_q, rows(job.rows));
    const int steps_after = Uniform(job.steps_after);
    stream.FinishJob();
    stream.Pass(steps_after);
  }
}

template <class T, class S>
__device__ void ConsumeByKey(Storage<S>& shared, int side, const AttentionBackward& op) {
  constexpr int kBlocks = S::kStep / 8;
  const int first_column = S::kByColumns ? side * S::kColumns : 0;
  Consumer stream(shared.pipe(), side);
  while (stream.AwaitJob()) {
    const Job& job = stream.job();
    auto& [k, v] = stream.own()[S::kByColumns ? 0 : side];
    Fragment<S::kColumns / 8> d_k = {}, d_v = {};
    const int steps = Uniform(job.steps);

    for (int member = 0; member < op.group; ++member) {
      stream.Pass(Uniform(job.steps_before + (member > 0 ? job.steps_after : 0)));
      const GradientsByKey<S::kStep, S::kIsPlain> gradients(op, job.head * op.group + member, job.index);
      Patch patch = UniformPatch(job);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, patch.first += S::kStep) {
        const int slot = stream.Take();
        auto& [q, d_out] = stream[slot];
        Fragment<kBlocks> scores, d_scores;
        Factors<kBlocks> weights, factors;
        StartMultiplying<T>(scores, k, q);
        StartMultiplying<T>(d_scores, v, d_out);
        AwaitProducts(scores, d_scores);
        gradients.template Step<T>(weights, factors, scores, d_scores, patch, shared.states[slot],
                                   [&](auto& weights, auto& factors, int row) {
                                     StartAccumulating<T>(d_v, weights, stream[slot][1], first_column, row);
                                     StartAccumulating<T>(d_k, factors, stream[slot][0], first_column, row);
                                   });
        AwaitProducts(d_k, d_v, weights, factors);
        stream.Release(slot);
      }
    }

    if (S::kByColumns) stream.AwaitOtherSide();  // which reads the same own tiles
    const Destination rows{job.first_row, job.rows, job.head, first_column};
    StoreRows<T, false>(d_k, {op.variant.scale, op.variant.scale}, k, op.d_k, rows);
    StoreRows<T, false>(d_v, {op.dropout.boost, op.dropout.boost}, v, op.d_v, rows);
    const int steps_after = Uniform(job.steps_after);
    stream.FinishJob();
    stream.Pass(steps_after);
  }
}

template <class T, class S, bool kByKey>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    HopperGradients(const __grid_constant__ AttentionBackward op, const __grid_constant__ WorkList work,
                    const __grid_constant__ Maps maps) {
  Storage<S>& shared = *SharedStorage<Storage<S>>();
  const int warp = UniformWarp();
  if (warp == 0) shared.pipe().Init(kByKey ? 1 + 32 : 1);  // by key, each lane copies states too
  ClearUnloadedPanels<S::kSize>(shared.pipe().tiles, op.head_size);
  __syncthreads();

  if (warp >= kConsumers / 32) {
    ShrinkRegisters<24>();
    if (warp == kConsumers / 32) Produce<S, kByKey>(shared, op, work, maps);
  } else {
    GrowRegisters<240>();
    if constexpr (kByKey) {
      ConsumeByKey<T>(shared, warp / 4, op);
    } else {
      ConsumeByQuery<T>(shared, warp / 4, op);
    }
  }
}

template <class T, class S>
void Differentiate(const Cuda& cuda, const AttentionBackward& op) {
  using Own = typename S::Own;
  using Visited = typename S::Visited;
  const int kv_heads = op.heads / op.group, queries = op.layout.query_rows(), keys = op.layout.key_rows();
  const auto launch = [&](auto kernel, const WorkList& work, const Maps& maps) {
    const int64_t blocks = std::min<int64_t>(work.most_items(), cuda.multiprocessors);
    Launch(cuda, kernel, {blocks, kConsumers + kWarpgroup, sizeof(Storage<S>)}, op, work, maps);
  };
  launch(HopperGradients<T, S, false>,
         {Schedule(op.schedule), {op.heads, op.group, S::kByColumns}, op.variant.window, op.counter},
         {.own = {TileMap<Own>(op.q, op.heads, queries), TileMap<Own>(op.d_out, op.heads, queries)},
          .visited = {TileMap<Visited>(op.k, kv_heads, keys), TileMap<Visited>(op.v, kv_heads, keys)},
          .out = TileMap<Own>(op.out, op.heads, queries)});
  launch(
      HopperGradients<T, S, true>,
      {Schedule(op.key_schedule), {kv_heads, 1, S::kByColumns}, op.variant.window.Mirrored(), op.counter + 1},
      {.own = {TileMap<Own>(op.k, kv_heads, keys), TileMap<Own>(op.v, kv_heads, keys)},
       .visited = {TileMap<Visited>(op.q, op.heads, queries),
                   TileMap<Visited>(op.d_out, op.heads, queries)}});
}

}  // namespace

void DifferentiateOnHopper(const Cuda& cuda, const AttentionBackward& op) {
  DispatchHalf(op.q.buffer, [&]<class T> {
    DispatchAtLeast<64, 128, 256>(op.head_size, [&]<int kSize> {
      IsPlain(op) ? Differentiate<T, Shape<kSize, true>>(cuda, op)
                  : Differentiate<T, Shape<kSize, false>>(cuda, op);
    });
  });
}

}  // namespace jax_ops
