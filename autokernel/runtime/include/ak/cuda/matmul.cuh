// A matrix product by blocks: a pipeline of tiles in shared memory, sums in registers, and an epilogue.
#pragma once
#include "ak/cuda/tile.cuh"

namespace ak {

// Which part of the product a block computes. Neighbouring blocks form a patch, so they share tiles in L2.
template <class Plan>
struct ProductBlock {
  using Index = typename Plan::Index;
  Index batch, split, row, column;

  AK_DEVICE ProductBlock(const Plan plan = {}) {
    const unsigned down = ceil_div(plan.rows, Plan::block_rows), band = least(down, 8u);
    const unsigned across = ceil_div(plan.columns, Plan::block_columns);
    const unsigned matrix = blockIdx.x / (down * across), tile = blockIdx.x % (down * across);
    const unsigned top = tile / (band * across) * band, within = tile % (band * across);
    const unsigned height = down % band ? least(band, down - top) : band;
    batch = matrix / Plan::splits;
    split = matrix % Plan::splits;
    row = Index(top + within % height) * Plan::block_rows;
    column = Index(within / height) * Plan::block_columns;
  }
};

// One left side times one or more right sides. left(batch, row, k) and each right(batch, column, k) are
// sources as Tile::fill takes them. finish(batch, split, row, column, sums) gets Plan::lanes columns:
// sums[p] is the pack of product p. With several splits, those are sums over a part of the depth.
// The plan's rows, columns and depth are constants, or members where they vary. `lanes` divides its columns.
template <class Plan, class Finish, class Left, class... Rights>
AK_DEVICE void matmul_by(const Plan plan, Finish finish, Left left, Rights... rights) {
  using T = typename Plan::Element;
  using Index = typename Plan::Index;
  using LeftTile = Tile<T, Plan::block_rows, Plan::block_depth, Plan::left_along_depth>;
  using RightTile = Tile<T, Plan::block_columns, Plan::block_depth, Plan::right_along_depth>;
  constexpr int products = sizeof...(Rights), stages = Plan::stages;
  constexpr int threads = 32 * Plan::warps_down * Plan::warps_across, width = products * Plan::block_columns;
  constexpr int M = Plan::block_rows / Plan::warps_down / 16, N = width / Plan::warps_across / 8;
  constexpr int stage_size = LeftTile::size + products * RightTile::size;
  using Staged = Results<Plan::block_rows, width>;
  static_assert(16 * M * Plan::warps_down == Plan::block_rows && 8 * N * Plan::warps_across == width &&
                    N % 2 == 0 && Plan::warps_across % products == 0,
                "each warp needs a multiple of 16 rows and of 16 columns, of one product");
  static_assert(stages >= 2);
  static_assert(Plan::shared_bytes >= greatest(stages * stage_size * sizeof(T), Staged::size * sizeof(float)));

  const ProductBlock<Plan> block(plan);
  const int warp = threadIdx.x / 32;
  const int row = warp / Plan::warps_across * 16 * M, column = warp % Plan::warps_across * 8 * N;
  const Index all_steps = ceil_div(plan.depth, Plan::block_depth), share = ceil_div(all_steps, Plan::splits);
  const Index first = block.split * share, steps = least(share, all_steps - first);

  float sums[M][N][4] = {};
  // Each turn starts to fill the stage that the last turn used, and uses the next one.
  int filled = 0;
  _Pragma("unroll 1") for (Index step = 1 - stages; step < steps; ++step) {
    wait_for_copies<stages - 2>();
    __syncthreads();
    if (step + stages - 1 < steps) {
      const Index k = (first + step + stages - 1) * Plan::block_depth;
      T* to = shared_memory<T>() + filled * stage_size;
      LeftTile{to}.template fill<threads, Index>(
          plan.rows, plan.depth, block.row, k, [&](Index r, Index d) { return left(block.batch, r, d); });
      to += LeftTile::size;
      const auto fill_right = [&](auto right) {
        RightTile{to}.template fill<threads, Index>(
            plan.columns, plan.depth, block.column, k, [&](Index c, Index d) { return right(block.batch, c, d); });
        to += RightTile::size;
      };
      (fill_right(rights), ...);
    }
    commit_copies();
    filled = filled + 1 < stages ? filled + 1 : 0;
    if (step >= 0) {
      T* const from = shared_memory<T>() + filled * stage_size;
      const RightTile right{from + LeftTile::size + column / Plan::block_columns * RightTile::size};
      multiply(sums, LeftTile{from}, row, right, column % Plan::block_columns);
    }
  }

  const Staged results{shared_memory<float>()};
  __syncthreads();
  results.put(sums, row, column);
  __syncthreads();
  for_results<threads, Plan::block_rows, Plan::block_columns, Plan::lanes, Plan::finish_down>([&](int r, int c) {
    const bool row_in = plan.rows % Plan::block_rows == 0 || block.row + r < plan.rows;
    if (row_in && (plan.columns % Plan::block_columns == 0 || block.column + c < plan.columns))
      finish(block.batch, block.split, block.row + r, block.column + c, each<products>([&](int product) {
               return results.template get<Plan::lanes>(r, product * Plan::block_columns + c);
             }));
  });
}

template <class Plan, class... Parts>
AK_DEVICE void matmul(Parts... parts) {
  static_assert(Plan::columns % Plan::lanes == 0);
  matmul_by(Plan{}, parts...);
}

}  // namespace ak
