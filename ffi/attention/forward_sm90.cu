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
  static constexpr int kStages = 384 / kHeadSize;

  // A stage is both warpgroups' queries, or one step's keys and values.
  alignas(1024) char stages[kStages][2][kTileBytes];
  char staging[2][kTileBytes];
  Job jobs[kStages][2];  // beside the queries
  Ring<kStages> ring;
};

// A sequence's last tile must read as zeros past its end, but TMA only fills in past the end of a tensor. So
// the map has two row axes of the same stride: a window of 64 rows, and the row at which that window ends.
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
template <class Body>
__device__ void ForEachItem(const Attention& op, const Schedule& schedule, int team, Body body) {
  const int teams = gridDim.x * kTeams, pairs = CeilDiv(op.heads, 2), items = *schedule.count * pairs;
  const int place = team * gridDim.x + blockIdx.x;
  for (int round = 0;; ++round) {
    const int item = round * teams + (round % 2 ? teams - 1 - place : place);
    if (item >= items) return;
    body(item, pairs);
  }
}

template <class T, int kHeadSize>
__device__ void Load(Team<T, kHeadSize>& team, int index, const Attention& op, const Schedule& schedule,
                     const Maps& maps) {
  typename decltype(team.ring)::Cursor at;
  const auto load = [&](int slot, const CUtensorMap& map, int head, int first_row, int rows) {
    rows = min(rows, kTileRows);
    LoadBox(team.stages[at.stage][slot], map, team.ring.full[at.stage], head * kHeadSize, kTileRows - rows,
            first_row + rows);
  };
  ForEachItem(op, schedule, index, [&](int item, int pairs) {
    // Each tile of a couple stands for both, on every second head.
    const Tile tile = schedule.tiles[item / pairs];
    const int head = item % pairs * 2 + tile.is_second, back = tile.is_second * kTileRows;
    const bool is_couple = tile.couple_queries > kTileRows;
    const int visible =
        op.causal ? Clamp(tile.position - back + tile.couple_queries, 0, tile.keys) : tile.keys;
    const int keys = head < op.heads ? visible : 0;
    const int stages_per_step = is_couple || head + 1 >= op.heads ? 1 : 2;

    team.ring.AwaitEmpty(at);
    for (int side = 0; side < 2; ++side) {
      const int shift = is_couple ? side * kTileRows : 0, own_head = is_couple ? head : head + side;
      const int queries = own_head < op.heads ? min(kTileRows, tile.couple_queries - shift) : 0;
      team.jobs[at.stage][side] = {tile.first_query - back + shift, queries, own_head,
                                   tile.position - back + shift,    keys,    stages_per_step};
    }
    team.ring.full[at.stage].ArriveExpecting(2 * team.kTileBytes);
    for (int side = 0; side < 2; ++side) {
      const Job& job = team.jobs[at.stage][side];
      load(side, maps.q, job.head, job.first_query, job.queries);
    }
    at.Advance();

    for (int key0 = 0; key0 < keys; key0 += kTileRows) {
      for (int side = 0; side < stages_per_step; ++side, at.Advance()) {
        team.ring.AwaitEmpty(at);
        team.ring.full[at.stage].ArriveExpecting(2 * team.kTileBytes);
        load(0, maps.k, (head + side) / op.group, tile.first_key + key0, keys - key0);
        load(1, maps.v, (head + side) / op.group, tile.first_key + key0, keys - key0);
      }
    }
  });
}

template <class T, int kHeadSize>
__device__ void Attend(Team<T, kHeadSize>& team, int index, int side, const Attention& op,
                       const Schedule& schedule) {
  constexpr int kRowBytes = kHeadSize * sizeof(T);
  typename decltype(team.ring)::Cursor at;
  const auto release = [&] {
    __syncwarp();
    if (threadIdx.x % 32 == 0) team.ring.empty[at.stage].Arrive();
    at.Advance();
  };
  const auto skip = [&] {
    team.ring.AwaitFull(at);
    release();
  };
  ForEachItem(op, schedule, index, [&](int, int) {
    team.ring.AwaitFull(at);
    const Job job = team.jobs[at.stage][side];
    uint32_t q[kHeadSize / 16][4];
    LoadQueries<kHeadSize>(q, SharedAddress(team.stages[at.stage][side]));
    release();

    OnlineSoftmax<T, kHeadSize> softmax;
    for (int key0 = 0; key0 < job.keys; key0 += kTileRows) {
      if (job.stages_per_step == 2 && side == 1) skip();
      team.ring.AwaitFull(at);
      const uint64_t keys = Descriptor<kRowBytes>(team.stages[at.stage][0]),
                     values = keys + team.kTileBytes / 16;

      Scores scores;
      BeginProducts();
#pragma unroll
      for (int k = 0; k < kHeadSize / 16; ++k) Wgmma<T, Major::kK>(scores, q[k], keys + 2 * k, k > 0);
      CommitProducts();
      AwaitProducts(scores);

      Mask(scores, key0, job.keys, job.position, op.causal);
      softmax.Step(scores, op.scale * kLog2E);
      Probabilities probabilities;
      Round<T>(probabilities, scores);

      BeginProducts(softmax.out, probabilities);
#pragma unroll
      for (int k = 0; k < kTileRows / 16; ++k)
        Wgmma<T, Major::kN>(softmax.out, probabilities[k], values + k * kRowBytes, true);
      CommitProducts();
      AwaitProducts(softmax.out);
      release();
      if (job.stages_per_step == 2 && side == 0) skip();
    }
    softmax.Write(op, job.first_query, job.queries, job.head, team.staging[side]);
  });
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    HopperAttention(const __grid_constant__ Attention op, Schedule schedule,
                    const __grid_constant__ Maps maps) {
  auto* teams = SharedStorage<Team<T, kHeadSize>>();
  if (threadIdx.x < kTeams) teams[threadIdx.x].ring.Init(2 * kWarpgroup / 32);
  __syncthreads();

  if (const int warp = UniformWarp(); warp >= kConsumers / 32) {
    ShrinkRegisters<32>();
    const int index = warp - kConsumers / 32;
    if (index >= kTeams) {
      constexpr int kIdle = kWarpgroup - 32 * kTeams;
      ClearSpareRows<T, uint4>(op, blockIdx.x * kIdle + threadIdx.x % kIdle, gridDim.x * kIdle);
    } else if (ElectOne()) {
      Load(teams[index], index, op, schedule, maps);
    }
  } else {
    GrowRegisters<112>();
    Attend(teams[warp / 8], warp / 8, warp / 4 % 2, op, schedule);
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
