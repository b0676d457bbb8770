// Attention on Hopper: one persistent block to a multiprocessor, with TMA loads and wgmma.
//
// A block is two teams. A team is a loading thread, a ring of stages, and two warpgroups that take 64 queries
// each: either a couple of tiles of one head, which share their keys and values, or a lone tile of two heads.
// While one of the four warpgroups multiplies, the others are in their softmax; the loader runs ahead across
// jobs, so short sequences stream through at the speed of memory.
#include "attention/online_softmax.cuh"
#include "common/hopper.cuh"

namespace jax_ops {
namespace {

constexpr int kTeams = 2;
constexpr int kConsumers = 2 * kTeams * kWarpgroup;

// What one warpgroup does next.
struct Job {
  int first_query, queries, head, position;
  int keys, stages_per_step;  // one stage if the team shares keys and values, or one for each warpgroup
};

template <class T, int kHeadSize>
struct Team {
  static constexpr int kTileBytes = kTileRows * kHeadSize * sizeof(T);
  static constexpr int kJobsAhead = 128 / kHeadSize, kStages = 320 / kHeadSize;

  // A warpgroup's result leaves through the tile that its queries came in. They stay there, not in registers,
  // because ptxas 13.0 overwrites a wgmma's register operand that should live across a loop.
  alignas(1024) char queries[kJobsAhead][2][kTileBytes];
  char keys_and_values[kStages][2][kTileBytes];
  Job jobs[kJobsAhead][2];
  Ring<kJobsAhead> job_ring;
  Ring<kStages> ring;
};

// A sequence's last tile must read as zeros past its end, but TMA only fills in past the end of a tensor. So
// the map has two row axes of the same stride: a window of 64 rows, and the row at which that window ends.
// Its origin lies before the buffer, and TMA reads there if a box is wholly outside: never load zero rows.
template <class T>
CUtensorMap WindowMap(const Heads& heads, int64_t rows) {
  const int64_t stride = heads.row_stride();
  return TensorMap(heads.at<T>(-kTileRows, 0),
                   {{stride - heads.first_head * heads.head_size, 1, heads.head_size},
                    {kTileRows, stride, kTileRows},
                    {rows + 1, stride, 1}});
}

struct Maps {
  CUtensorMap q, k, v;
};

// The rounds go to and fro over the teams, which evens out a list that is sorted by cost.
__device__ int ItemOf(int team, int round) {
  const int teams = gridDim.x * kTeams, place = team * gridDim.x + blockIdx.x;
  return round * teams + (round % 2 ? teams - 1 - place : place);
}

template <class T, int kHeadSize>
__device__ void Load(Team<T, kHeadSize>& team, int index, const Attention& op, const Schedule& schedule,
                     const Maps& maps) {
  const auto load = [](void* to, const CUtensorMap& map, Barrier& full, int head, int first_row, int rows) {
    rows = min(rows, kTileRows);
    LoadBox(to, map, full, int3{head * kHeadSize, kTileRows - rows, first_row + rows});
  };
  // An item is a tile and a pair of heads. The next tile is read a round ahead, to hide the latency.
  const int pairs = CeilDiv(op.heads, 2), items = *schedule.count * pairs;
  const auto tile_of = [&](int round) {
    return schedule.tiles[min(ItemOf(index, round) / pairs, schedule.capacity - 1)];
  };
  typename decltype(team.job_ring)::Cursor job_at;
  typename decltype(team.ring)::Cursor at;
  Tile next = tile_of(0);
  AwaitPredecessor();
  for (int round = 0; ItemOf(index, round) < items; ++round, job_at.Advance()) {
    const Tile tile = next;
    next = tile_of(round + 1);
    // Each tile of a couple stands for both, on one head of the pair.
    const int head = ItemOf(index, round) % pairs * 2 + tile.is_second, back = tile.is_second * kTileRows;
    const bool is_couple = tile.couple_queries > kTileRows;
    const int visible =
        op.causal ? Clamp(tile.position - back + tile.couple_queries, 0, tile.keys) : tile.keys;
    const int keys = head < op.heads ? visible : 0;
    const int stages_per_step = is_couple || head + 1 >= op.heads ? 1 : 2;

    team.job_ring.AwaitEmpty(job_at);
    Barrier& job_full = team.job_ring.full[job_at.stage];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int shift = is_couple ? side * kTileRows : 0, own_head = is_couple ? head : head + side;
      const int first = tile.first_query - back + shift,
                queries = min(kTileRows, tile.couple_queries - shift);
      // An odd number of heads leaves a warpgroup nothing to write.
      team.jobs[job_at.stage][side] = {first,    own_head < op.heads ? queries : 0,
                                       own_head, tile.position - back + shift,
                                       keys,     stages_per_step};
      load(team.queries[job_at.stage][side], maps.q, job_full, min(own_head, op.heads - 1), first, queries);
    }
    job_full.ArriveExpecting(2 * team.kTileBytes);

    const int kv_heads[2] = {head / op.group, (head + 1) / op.group};
    for (int key0 = 0; key0 < keys; key0 += kTileRows) {
      for (int side = 0; side < stages_per_step; ++side, at.Advance()) {
        Barrier& full = team.ring.full[at.stage];
        const int kv_head = side ? kv_heads[1] : kv_heads[0];
        team.ring.AwaitEmpty(at);
        full.ArriveExpecting(2 * team.kTileBytes);
        load(team.keys_and_values[at.stage][0], maps.k, full, kv_head, tile.first_key + key0, keys - key0);
        load(team.keys_and_values[at.stage][1], maps.v, full, kv_head, tile.first_key + key0, keys - key0);
      }
    }
  }
}

template <class T, int kHeadSize>
__device__ void Attend(Team<T, kHeadSize>& team, int warp, const Attention& op, const Schedule& schedule) {
  const int index = warp / 8, side = warp / 4 % 2;
  constexpr int kRowBytes = kHeadSize * sizeof(T);
  const auto release = [](Barrier& empty) {
    if (threadIdx.x % 32 == 0) empty.Arrive();
  };
  typename decltype(team.job_ring)::Cursor job_at;
  typename decltype(team.ring)::Cursor at;
  const int items = *schedule.count * CeilDiv(op.heads, 2);
  for (int round = 0; ItemOf(index, round) < items; ++round, job_at.Advance()) {
    team.job_ring.AwaitFull(job_at);
    const Job& job = team.jobs[job_at.stage][side];
    const int keys = Uniform(job.keys), queries = Uniform(job.queries);
    const bool is_shared = Uniform(job.stages_per_step) == 1;
    // A warp always runs on the same scheduler. So that short sequences do not all load the first two, the
    // second warpgroup moves them to its last two warps; its first two then multiply rows that nobody needs.
    const int shift = side == 1 && queries <= kTileRows / 2 ? kTileRows / 2 : 0;
    const bool has_queries = static_cast<unsigned>(warp % 4 * 16 - shift) < queries;
    char* tile = team.queries[job_at.stage][side] - shift * kRowBytes;
    const uint64_t q = Descriptor<kRowBytes>(tile);
    const auto pass = [&] {
      release(team.ring.empty[at.stage]);
      at.Advance();
    };
    OnlineSoftmax<T, kHeadSize> softmax;

    for (int key0 = 0; key0 < keys; key0 += kTileRows) {
      if (!is_shared && side == 1) team.ring.AwaitFull(at), pass();
      const uint64_t k = Descriptor<kRowBytes>(team.keys_and_values[at.stage][0]),
                     v = k + team.kTileBytes / 16;
      team.ring.AwaitFull(at);
      Scores scores;
      BeginProducts();
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i) Wgmma<T>(scores, q + 2 * i, k + 2 * i, i > 0);
      CommitProducts();
      AwaitProducts(scores);

      Probabilities probabilities;
      if (has_queries) {
        Mask(scores, key0, keys, op.causal ? job.position - shift : 0, op.causal);
        softmax.Step(probabilities, scores, op.scale * kLog2E, key0 == 0);
      }

      BeginProducts(softmax.out, probabilities);
#pragma unroll
      for (int i = 0; i < kTileRows / 16; ++i)
        WgmmaTransposed<T>(softmax.out, probabilities[i], v + i * kRowBytes);
      CommitProducts();
      AwaitProducts(softmax.out);
      pass();
      if (!is_shared && side == 0) team.ring.AwaitFull(at), pass();
    }
    if (has_queries) softmax.Write(op, job.first_query - shift, queries + shift, job.head, tile);
    FenceBeforeAsyncAccess();
    __syncwarp();
    release(team.job_ring.empty[job_at.stage]);
  }
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    HopperAttention(const __grid_constant__ Attention op, Schedule schedule,
                    const __grid_constant__ Maps maps) {
  AdmitSuccessor();
  auto* teams = SharedStorage<Team<T, kHeadSize>>();
  const int warp = UniformWarp();
  if (warp < kTeams) teams[warp].ring.Init(2 * kWarpgroup / 32);
  if (warp / kTeams == 1) teams[warp % kTeams].job_ring.Init(2 * kWarpgroup / 32);
  if (threadIdx.x == kConsumers) PrefetchMap(maps.q), PrefetchMap(maps.k), PrefetchMap(maps.v);
  __syncthreads();

  if (warp >= kConsumers / 32) {
    ShrinkRegisters<32>();
    const int index = warp - kConsumers / 32;
    if (index >= kTeams) {
      constexpr int kIdle = kWarpgroup - 32 * kTeams;
      AwaitPredecessor();
      ClearSpareRows<T, uint4>(op, blockIdx.x * kIdle + threadIdx.x % kIdle, gridDim.x * kIdle);
    } else if (ElectOne()) {
      Load(teams[index], index, op, schedule, maps);
    }
  } else {
    GrowRegisters<112>();
    Attend(teams[warp / 8], warp, op, schedule);
  }
}

}  // namespace

void AttendOnHopper(const Cuda& cuda, const Attention& op) {
  const Schedule schedule(op.schedule);
  const int64_t items = int64_t{schedule.capacity} * CeilDiv(op.heads, 2);
  Require(items < 1 << 30, "the problem has more than 2^30 tiles");
  DispatchHalf(op.q.buffer, [&]<class T> {
    const Maps maps{WindowMap<T>(op.q, op.queries.capacity), WindowMap<T>(op.k, op.keys.capacity),
                    WindowMap<T>(op.v, op.keys.capacity)};
    DispatchAtLeast<32, 64>(op.head_size, [&]<int kHeadSize> {
      const Grid grid{Clamp<int64_t>(items, 1, cuda.multiprocessors), kConsumers + kWarpgroup,
                      kTeams * sizeof(Team<T, kHeadSize>)};
      Launch(cuda, HopperAttention<T, kHeadSize>, grid, op, schedule, maps);
    });
  });
}

}  // namespace jax_ops
