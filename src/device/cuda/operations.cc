#include "device/cuda/operations.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "device/cuda/kernels/gemm/gemm.h"
#include "device/cuda/kernels/gqa/gqa.h"
#include "device/cuda/kernels/mla/mla.h"
#include "device/cuda/kernels/moe/moe.h"

namespace winnow::cuda {
namespace {

ProductInput From(const Normed& x) { return {.x = x, .row_stride = x.width}; }

ProductInput From(const Bf16* values, int row_stride, int batch_stride = 0) {
  return {.x = {.values = const_cast<Bf16*>(values)}, .row_stride = row_stride, .batch_stride = batch_stride};
}

ProductOutput To(float* values, int row_stride, int batch_stride = 0) {
  return {Epilogue::kFloat, values, row_stride, batch_stride};
}

ProductOutput To(Bf16* values, int row_stride, int batch_stride = 0) {
  return {Epilogue::kBf16, values, row_stride, batch_stride};
}

ProductOutput To(const Hidden& hidden, const float* norm, bool add) {
  return {.epilogue = Epilogue::kHidden, .hidden = hidden, .norm = norm, .add = add};
}

ProductOutput ToGated(Bf16* values, int row_stride) { return {Epilogue::kGated, values, row_stride}; }

// Sums each output in one run, as kernels that give a whole tile to one warp need.
Product Unsplit(const Matrix& matrix, int rows, const ProductInput& input, const ProductOutput& output) {
  const bool on_fp4_cores = matrix.shape.count == 1 && SuitsFp4Cores(matrix.shape, rows);
  return {.weights = Packed(matrix), .rows = rows, .input = input, .output = output, .on_fp4_cores = on_fp4_cores};
}

Product Linear(const Matrix& matrix, int rows, const ProductInput& input, const ProductOutput& output) {
  Product product = Unsplit(matrix, rows, input, output);
  product.splits = ChooseSplits(matrix.shape, 1);
  return product;
}

Product PerHead(const Matrix& matrices, int rows, const ProductInput& input, const ProductOutput& output) {
  Product product = Unsplit(matrices, rows, input, output);
  product.batches = matrices.shape.count;
  product.splits = ChooseSplits(matrices.shape, matrices.shape.count);
  return product;
}

ProductKernel Choose(const Gpu& gpu, const Workspace& space, const std::vector<Product>& products) {
  std::vector<ProductSize> sizes(products.size());
  std::ranges::transform(products, sizes.begin(), &Product::Size);
  return ChooseProduct(gpu, products.empty() ? 0 : products.front().rows, sizes, space.partial_floats);
}

// Those that suit FP4 tensor cores go there, if there are any, and the rest together to `kernel`.
void Launch(Queue& queue, const Workspace& space, const ProductKernel& kernel, std::vector<Product> products) {
  const auto on_fp4_cores = [&](const Product& product) {
    return product.on_fp4_cores && space.fp4_library != nullptr;
  };
  for (const Product& product : products) {
    if (on_fp4_cores(product)) LaunchFp4Product(queue, *space.fp4_library, space.fp4_memory, product);
  }
  std::erase_if(products, on_fp4_cores);
  LaunchProducts(queue, kernel, products, {space.row_scales, space.finished_blocks, space.partial_sums});
}

void Launch(Queue& queue, const Workspace& space, const std::vector<Product>& products) {
  Launch(queue, space, Choose(queue.gpu(), space, products), products);
}

// Each slice of columns is a batch, with logits of its own.
Product RouterLogits(const Gpu& gpu, const Workspace& space, const FeedForwardOp& op) {
  const MatrixShape& shape = op.router.gate.shape;
  WINNOW_CHECK(!shape.encoding.IsQuantized());  // Records cannot be sliced so.
  const int slices = gpu.warpgroups && op.rows.count > kMaxSlicedRows ? 1 : ChooseRouterSlices(shape.cols);
  const int stride = RoundUp(shape.rows, 4);
  Product product =
      Unsplit(op.router.gate, op.rows.count, From(op.hidden.normed), To(space.router_logits, slices * stride, stride));
  product.batches = slices;
  product.weights.units /= slices;
  product.weights.matrix_stride = product.weights.units;
  product.input.batch_stride = shape.cols / slices;
  product.splits = ChooseSplits({.rows = shape.rows, .cols = shape.cols / slices}, slices);
  return product;
}

void Route(Queue& queue, const Workspace& space, const FeedForwardOp& op, const ExpertGroups& groups) {
  const Product logits = RouterLogits(queue.gpu(), space, op);
  Launch(queue, space, {logits});
  const RouteParams route = {op.rows,
                             op.router,
                             space.router_logits,
                             logits.batches,
                             op.chosen,
                             space.expert_weights,
                             groups,
                             space.finished_blocks};
  LaunchRoute(queue, route);
  if (groups.size > kMmaRows) LaunchGroupPairs(queue, route);
}

bool HasLeanCodes(const FeedForwardOp& op) {
  const auto lean = [](const Matrix& matrix) {
    return matrix.data == nullptr || !SplitsWeights(ChooseDecoder(matrix.shape));
  };
  return op.experts.gate_up.shape.encoding.IsQuantized() && lean(op.experts.gate_up) && lean(op.experts.down) &&
         lean(op.shared.gate_up) && lean(op.shared.down);
}

// One launch for some narrow products and their `takers`, each of which takes the outputs of one. An expert's second
// product then streams while others' first ones end. Only the last may have several groups.
std::vector<Product> Chained(std::vector<Product> products, const std::vector<Product>& takers, unsigned* counts) {
  for (size_t i = 0; i < takers.size(); ++i) {
    Product taker = takers[i];
    taker.input_tiles = products[i].made_tiles = counts + i;
    taker.all_input_tiles = products[i].weights.tiles;
    taker.independent = products[i].independent;
    taker.follows_routing = products[i].follows_routing;
    products.push_back(taker);
  }
  return products;
}

void DenseMlp(Queue& queue, const Workspace& space, const FeedForwardOp& op) {
  const int width = op.shared.down.shape.cols;
  Launch(queue, space, {Linear(op.shared.gate_up, op.rows.count, From(op.hidden.normed), ToGated(space.inner, width))});
  Launch(queue, space,
         {Linear(op.shared.down, op.rows.count, From(space.inner, width), To(op.Out(), op.next_norm, op.Adds()))});
}

void MixtureOfExperts(Queue& queue, const Workspace& space, const FeedForwardOp& op) {
  const int rows = op.rows.count;
  const int per_token = op.router.experts_per_token;
  const int pairs_per_row = per_token + 1;
  const bool has_shared = op.shared.down.data != nullptr;
  const int width = std::max(op.experts.down.shape.cols, has_shared ? op.shared.down.shape.cols : 0);
  const int hidden = op.hidden.normed.width;
  const ProductKernel kernel =
      ChooseExpertProduct(queue.gpu(), rows, rows * per_token, op.experts.down.shape, HasLeanCodes(op));
  const bool on_fp4_cores = space.fp4_library != nullptr && SuitsFp4Cores(op.experts.gate_up.shape, rows * per_token) &&
                            SuitsFp4Cores(op.experts.down.shape, rows * per_token) && !kernel.IsNarrow();
  const int group_size = on_fp4_cores ? kFp4Rows : kernel.rows;
  const ExpertGroups groups = {MaxExpertGroups(rows * per_token, op.router.gate.shape.rows, group_size), group_size,
                               space.group_experts, space.group_pairs, space.group_count};

  Route(queue, space, op, groups);

  // The shared expert goes first: it needs no routing, so it keeps the memory busy meanwhile.
  Bf16* shared_inner = space.inner + static_cast<ptrdiff_t>(per_token) * width;
  std::vector<Product> products;
  if (has_shared) {
    products.push_back(
        Linear(op.shared.gate_up, rows, From(op.hidden.normed), ToGated(shared_inner, pairs_per_row * width)));
    products.back().independent = true;
  }
  products.push_back(Linear(op.experts.gate_up, rows, From(op.hidden.normed), ToGated(space.inner, width)));
  products.back().groups = groups;
  products.back().on_fp4_cores = on_fp4_cores;
  products.back().pairs_per_input_row = pairs_per_row;
  products.back().follows_routing = true;

  const MixParams mix = {rows, per_token, has_shared, space.expert_weights, op.Out(), op.next_norm, op.Adds()};
  const int splits = ChooseSplits({.rows = hidden, .cols = width}, per_token);
  if (FusesDown(rows, splits)) {
    Launch(queue, space, kernel, products);
    const PackedMatrix shared = has_shared ? Packed(op.shared.down) : PackedMatrix{};
    LaunchExpertsDown(queue, {mix, Packed(op.experts.down), shared, groups, space.inner, width});
    return;
  }
  std::vector<Product> downs;
  if (has_shared) {
    Bf16* shared_outputs = space.expert_outputs + static_cast<ptrdiff_t>(per_token) * hidden;
    downs.push_back(Unsplit(op.shared.down, rows, From(shared_inner, pairs_per_row * width),
                            To(shared_outputs, pairs_per_row * hidden)));
  }
  downs.push_back(Unsplit(op.experts.down, rows, From(space.inner, width), To(space.expert_outputs, hidden)));
  downs.back().groups = groups;
  downs.back().on_fp4_cores = on_fp4_cores;
  for (Product& product : downs) product.splits = splits;
  if (rows <= kMmaRows) {
    Launch(queue, space, kernel, Chained(products, downs, space.inner_tiles));
  } else {
    Launch(queue, space, kernel, products);
    Launch(queue, space, kernel, downs);
  }
  LaunchMix(queue, mix, space.expert_outputs, space.inner_tiles);
}

}  // namespace

void Project(Queue& queue, const Workspace& space, const ProjectOp& op) {
  Launch(queue, space, {Linear(op.weights, op.rows, From(op.x, op.Stride()), To(op.out, op.next_norm, op.add))});
}

void PrepareAttention(Queue& queue, const Workspace& space, const PrepareAttentionOp& op) {
  const AttentionWeights& attention = op.attention;
  const IndexerWeights& indexer = op.indexer;
  const int rows = op.rows.count;
  const bool has_queries = op.queries != nullptr;
  const bool has_index_queries = op.index_queries.values != nullptr;
  const Normed query_latent = {space.query_latent, space.query_squares, attention.q_a.shape.rows, op.x.epsilon};

  std::vector<Product> products;
  const auto add = [&](const Matrix& matrix, const Normed& x, auto* to) {
    products.push_back(Linear(matrix, rows, From(x), To(to, matrix.shape.rows)));
  };
  // The longest blocks start first, and this matrix is the one that checkpoints leave in BF16.
  if (has_index_queries) add(indexer.weights_proj, op.x, space.index_weights);
  if (op.index_cache != nullptr) add(indexer.wk, op.x, space.index_key);
  if (op.latent_cache.keys != nullptr) add(attention.kv_a, op.x, space.latent);
  if (has_queries) {
    products.push_back(
        Linear(attention.q_a, rows, From(op.x), To({.normed = query_latent}, attention.q_a_norm, false)));
  }
  Launch(queue, space, products);

  products.clear();
  if (has_index_queries) add(indexer.wq_b, query_latent, space.index_queries);
  if (has_queries) add(attention.q_b, query_latent, space.queries);
  Launch(queue, space, products);

  products.clear();
  if (has_queries) {
    const int head_dim = attention.key_up.shape.cols + kRopeDim;
    products.push_back(PerHead(attention.key_up, rows, From(space.queries, attention.heads * head_dim, head_dim),
                               To(op.queries, attention.heads * kKeyDim, kKeyDim)));
  }
  const Projections projections = {space.latent, space.queries, space.index_key, space.index_queries,
                                   space.index_weights};
  const ProductKernel absorb = Choose(queue.gpu(), space, products);
  LaunchFinishProjections(queue, op, projections,
                          absorb.IsNarrow() ? ListProducts(queue.gpu(), absorb, products) : ProductList{});
  if (!absorb.IsNarrow()) Launch(queue, space, absorb, products);
}

void ScoreKeys(Queue& queue, const ScoreKeysOp& op) {
  const bool in_tiles = ScoresInTiles(queue.gpu(), std::max(op.rows.count, op.pass_rows), op.queries.heads);
  (in_tiles ? LaunchScoreTiles : LaunchScoreKeys)(queue, op);
}

void Attend(Queue& queue, const Workspace& space, const AttendOp& op, bool selection_is_fresh) {
  const int rows = op.rows.count;
  const int heads = op.value_up.shape.count;
  const int value_dim = op.value_up.shape.rows;
  if (const int band_rows = ChooseBandRows(queue.gpu(), rows, heads, op.top_k)) {
    const BandAttentionParams params = {
        op, band_rows, space.attended, space.key_bands, space.band_lists, space.key_band_counters};
    LaunchListBands(queue, params);
    LaunchBandAttention(queue, params);
  } else if (const auto resident = ChooseResidentAttention(queue.gpu(), rows, heads, op.top_k)) {
    auto* const norms = reinterpret_cast<float2*>(space.resident_norms);
    LaunchResidentAttention(queue, {op, *resident, space.attended, space.resident_sums, norms, selection_is_fresh});
  } else {
    const AttentionKernel kernel = ChooseAttention(queue.gpu(), rows, heads, op.top_k);
    auto* const norms = reinterpret_cast<float2*>(space.split_norms);
    selection_is_fresh |= !queue.gpu().HasDependentLaunch();  // Fetching the old keys apart would gain nothing.
    LaunchAttention(queue, kernel, {op, space.attended, space.split_sums, norms, kernel.stages, selection_is_fresh});
  }

  Product value_up = PerHead(op.value_up, rows, From(space.attended, heads * kLatentDim, kLatentDim),
                             To(op.out, heads * value_dim, value_dim));
  value_up.releases_early = true;  // The output projection follows.
  Launch(queue, space, {value_up});
}

void PrepareGrouped(Queue& queue, const Workspace& space, const PrepareGroupedOp& op) {
  const int query_width = op.weights.q.matrix.shape.rows;
  const int kv_width = op.cache.heads * op.cache.head_dim;
  std::vector<Product> products;
  const auto add = [&](const BiasedMatrix& weights, int first_col) {
    const ProductOutput to = To(space.grouped_projections + first_col, query_width + 2 * kv_width);
    products.push_back(Linear(weights.matrix, op.rows.count, From(op.x), to));
  };
  if (op.queries != nullptr) add(op.weights.q, 0);
  if (op.writes_cache) {
    add(op.weights.k, query_width);
    add(op.weights.v, query_width + kv_width);
  }
  Launch(queue, space, products);
  LaunchFinishGrouped(queue, op, space.grouped_projections);
}

void AttendGrouped(Queue& queue, const Workspace& space, const AttendGroupedOp& op) {
  const GroupedKernel kernel = ChooseGroupedAttention(queue.gpu(), op.rows.count, op.heads, op.cache);
  auto* const norms = reinterpret_cast<float2*>(space.grouped_norms);
  LaunchGroupedAttention(queue, {op, kernel, space.grouped_sums, norms, space.bands, space.band_counters});
}

void FeedForward(Queue& queue, const Workspace& space, const FeedForwardOp& op) {
  if (op.experts.down.data != nullptr) {
    MixtureOfExperts(queue, space, op);
  } else {
    DenseMlp(queue, space, op);
  }
}

void Logits(Queue& queue, const Workspace& space, const LogitsOp& op) {
  Product product = Linear(op.head, op.count, From(op.x), To(op.logits, op.Stride()));
  product.input.index = op.index;
  Launch(queue, space, {product});
}

}  // namespace winnow::cuda
