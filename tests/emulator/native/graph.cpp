// Lists the unevaluated graph behind some MLX arrays, one primitive per line, producers first:
//   name <tab> id:elements:bytes of each input <tab> the same for each output
// It uses only inline accessors, so it needs MLX's headers but not its library.
#include <string>
#include <unordered_set>
#include <vector>

#include "mlx/primitives.h"

using mlx::core::array;

namespace {

std::string describe_array(const array& a) {
  return std::to_string(a.id()) + ":" + std::to_string(a.size()) + ":" +
         std::to_string(a.size() * a.dtype().size()) + " ";
}

void visit_array(const array& a, std::unordered_set<std::uintptr_t>& seen, std::string& text) {
  if (!a.has_primitive() || !seen.insert(a.id()).second) return;
  for (const array& sibling : a.siblings()) seen.insert(sibling.id());
  for (const array& input : a.inputs()) visit_array(input, seen, text);
  text += std::string(a.primitive().name()) + "\t";
  for (const array& input : a.inputs()) text += describe_array(input);
  text += "\t" + describe_array(a);
  for (const array& sibling : a.siblings()) text += describe_array(sibling);
  text += "\n";
}

}  // namespace

extern "C" const char* list_graph(const array* const* outputs, size_t count) {
  static std::string text;
  text.clear();
  std::unordered_set<std::uintptr_t> seen;
  for (size_t i = 0; i < count; ++i) visit_array(*outputs[i], seen, text);
  return text.c_str();
}
