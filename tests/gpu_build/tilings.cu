// Asks DeepGEMM how it would tile a product, as gemm_dispatch and grouped_gemm_dispatch do.
//
//   tilings OUTPUTS INPUTS MATRICES PROCESSORS MOST_TOKENS     a line for each number of tokens
//   tilings OUTPUTS INPUTS MATRICES PROCESSORS TOKENS source   the kernel that it would compile

#include <deep_gemm/compiler.cuh>

int main(int count, char** arguments) {
  using namespace deep_gemm;
  int outputs = atoi(arguments[1]);
  int inputs = atoi(arguments[2]);
  int matrices = atoi(arguments[3]);
  int processors = atoi(arguments[4]);
  int most = atoi(arguments[5]);
  bool wants_source = count > 6;
  GemmType type = matrices > 1 ? GemmType::GroupedWithOffset : GemmType::Normal;
  int swapped_below = matrices > 1 && processors == 78 ? 64 : 32;

  for (int tokens = wants_source ? most : 1; tokens <= most; tokens++) {
    bool swapped = tokens < swapped_below;
    auto [rows, columns, stages, multicast, memory] = jit::get_best_gemm_config(
        swapped ? outputs : tokens, swapped ? tokens : outputs, inputs, matrices, processors, false, swapped);
    if (wants_source) {
      std::cout << jit::generateKernel(outputs, inputs, rows, columns, 128, matrices, stages, multicast, type, swapped);
    } else {
      printf("%d %d %d %d %d\n", swapped, rows, columns, stages, multicast);
    }
  }
}
