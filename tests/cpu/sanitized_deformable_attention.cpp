// The C++ deformable attention as a program, for the sanitizers. It reads sizes as int64 and then the arrays, and
// writes the output and the four gradients. Each array is an allocation of its exact size.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "common/threads.cpp"
#include "deformable_attention/task.cpp"

using namespace fastdetr;
using namespace fastdetr::deformable;

template <class Item>
std::vector<Item> read(size_t count) {
  std::vector<Item> items(count);
  if (count && fread(items.data(), sizeof(Item), count, stdin) != count) exit(2);
  return items;
}

int main() {
  const auto next = [] { return static_cast<int>(read<int64_t>(1)[0]); };
  Problem p{};
  p.batch = next(), p.pixels = next(), p.heads = next(), p.channels = next();
  p.image_stride = next(), p.pixel_stride = next(), p.head_stride = next(), p.channel_stride = next();
  p.queries = next(), p.points = next(), p.num_levels = next(), p.reference_size = next(), p.discrete = next();
  std::vector<Level> levels;
  for (int level = 0; level < p.num_levels; ++level) levels.push_back({next(), next(), next()});

  const size_t rows = p.batch * p.queries * p.heads;
  const auto value = read<float>(next());
  const auto locations = read<float>(rows * p.points * 2);
  const auto weights = read<float>(rows * p.points);
  const auto references = read<float>(p.batch * p.queries * p.num_levels * p.reference_size);
  const auto point_scales = read<float>(p.points);
  const auto grad_output = read<float>(rows * p.channels);
  p.value = value.data(), p.locations = locations.data(), p.weights = weights.data();
  p.references = references.data(), p.point_scales = point_scales.data(), p.levels = levels.data();

  std::vector<std::vector<float>> results;
  const size_t values = p.batch * p.pixels * p.heads * p.channels;
  for (size_t size : {grad_output.size(), values, locations.size(), weights.size(), references.size() * p.heads}) {
    results.emplace_back(size, __builtin_nanf(""));
  }
  const Gradients gradients{grad_output.data(), results[1].data(), results[2].data(), results[3].data(),
                            results[4].data()};
  run_tasks(p.batch * p.heads, {1, [] {}}, [&](int64_t index, Worker& worker) {
    const Task task{index / p.heads, index % p.heads, 0, p.queries};
    forward_task<kInstructionSet>(p, results[0].data(), task, worker);
    backward_task<kInstructionSet>(p, gradients, task, worker);
  });
  for (const auto& result : results) {
    if (!result.empty()) fwrite(result.data(), sizeof(float), result.size(), stdout);
  }
}
