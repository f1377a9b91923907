#include "cuda/codegen/source.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "cuda/codegen/statements.h"
#include "cuda/codegen/tiling.h"

namespace torch_rnn::cuda::codegen {
namespace {

using c10::str;
using device::Transport;

constexpr std::array kMathNames{"kFloat16", "kBFloat16", "kTf32", "kFloat32"};
constexpr std::array kTransportNames{"kBlock", "kCluster", "kGrid"};
constexpr std::array kTypeNames{"Stored", "float", "Bool"};
constexpr std::array kBufferNames{"input",  "output",      "records",    "scratch", "context",
                                  "weight", "first_state", "last_state", "sums"};

const char* word_for(bool flag) { return flag ? "true" : "false"; }

// The library's headers need `constants`.
std::string source_with(const std::string& title, const std::string& constants, const std::string& includes,
                        const std::string& rest) {
  const auto in_namespace = [](const std::string& text) {
    return text.empty() ? text
                        : str("\nnamespace torch_rnn::device {\n\n", text, "\n}  // namespace torch_rnn::device\n");
  };
  return str("// ", title, "\n#include \"arguments.h\"\n", in_namespace(constants), "\n", includes, in_namespace(rest));
}

std::string math_constant(device::Math math) {
  return str("constexpr Math kMath = Math::", kMathNames[static_cast<int>(math)], ";\n");
}

class Writer {
 public:
  Writer(const Graph& graph, const step::Step& step, const Configuration& configuration,
         const std::function<Type(Buffer)>& type_of)
      : graph_(graph),
        step_(step),
        configuration_(configuration),
        type_of_(type_of),
        schedule_(graph),
        allocation_(choose_tiling(graph, schedule_, configuration)),
        tiling_(allocation_.tiling),
        out_(graph, schedule_.heads) {}

  Kernel write() && {
    const bool has_states = !graph_.states.empty();
    const std::string name = str(has_states ? "steps" : "tokens", configuration_.backward ? "_backward" : "_forward");
    declare_types();
    out_.line("{");  // the opening takes its place, once the arguments are known
    write_start();
    // A loop over passes takes registers from the weights. Without one, the card starts a team whenever it has room.
    const bool has_passes = schedule_.products.empty() || tiling_.transport == Transport::kGrid;
    out_.comment(has_passes ? "Each pass takes one set of rows through its steps."
                            : "The team takes one set of rows through the steps.");
    out_.line(has_passes
                  ? "for (Index index = team_index(); index < Pass::count(arguments); index += arguments.teams) {"
                  : "{");
    line("const Pass pass(arguments, ", has_passes ? "index" : "team_index()", ");");
    write_pass();
    out_.line("}");
    write_end();
    if (std::ssize(arrays_) > device::kMostArrays) throw Unsupported("the step has too many tensors for one kernel");

    std::string body = out_.text();
    body.replace(0, 2, opening(name));
    const std::string title =
        str("torch_rnn: ", has_states ? "all steps of a scan" : "work on all tokens of a scan", ", ",
            configuration_.backward ? "backward" : "forward", ". team.h explains the constants.");
    const auto includes = str(schedule_.products.empty() ? "" : "#include \"products.h\"\n",
                              joins_ > 0 ? "#include \"reductions.h\"\n" : "", "#include \"tensors.h\"\n");
    return {
        .name = name,
        .source = source_with(title, constants(), includes, str(types_, "\n", body)),
        .tiling = tiling_,
        .heads = schedule_.heads,
        .team_rows = tiling_.tiles * (schedule_.products.empty() ? 1 : 8),
        .shared_bytes = static_cast<int>(allocation_.shared_bytes),
        .most_teams = has_passes ? resident_teams(schedule_, configuration_, tiling_) : std::numeric_limits<int>::max(),
        .exchange_words = allocation_.exchange_words,
        .has_states = has_states,
        .arrays = arrays_,
        .constants = out_.constants(),
        .sum_columns = 0};
  }

 private:
  using Cursor = std::tuple<Buffer, int64_t, int64_t>;  // with a width and a repeat

  template <class... Words>
  void line(const Words&... words) {
    out_.line(str(words...));
  }

  std::string layout_of(int node) const { return out_.layout_of(graph_[node].units); }
  bool is_cluster() const { return tiling_.transport == Transport::kCluster; }
  int round_of(const Schedule::Matrices& product) const { return schedule_.transfers[product.transfer].round; }

  template <class Visit>
  void for_each_product_in(int round, const Visit& visit) {
    for (int product = 0; product < std::ssize(schedule_.products); ++product) {
      if (round_of(schedule_.products[product]) == round) visit(product, schedule_.products[product]);
    }
  }

  static std::string name_of(Buffer buffer) {
    const bool is_only = buffer.kind == Buffer::kRecords || buffer.kind == Buffer::kSums;
    return is_only ? kBufferNames[buffer.kind] : str(kBufferNames[buffer.kind], buffer.index);
  }

  std::string array_for(Buffer buffer) {
    if (std::ranges::count(arrays_, buffer) == 0) arrays_.push_back(buffer);
    return name_of(buffer);
  }

  // ---- Declarations

  std::string constants() const {
    return str(math_constant(configuration_.math),
               "constexpr Transport kTransport = Transport::", kTransportNames[static_cast<int>(tiling_.transport)],
               ";\nconstexpr int kHeads = ", schedule_.heads, ", kDirections = ", configuration_.directions,
               ", kMembers = ", tiling_.members, ";\nconstexpr int kGroupUnits = ", schedule_.group_units,
               ", kGroupWarps = ", tiling_.group_warps, ", kSplit = ", tiling_.split, ", kTiles = ", tiling_.tiles,
               ";\nconstexpr int kExchangeWords = ", allocation_.exchange_words,
               ";\nconstexpr bool kIsBackward = ", word_for(configuration_.backward),
               ", kHasStates = ", word_for(!graph_.states.empty()),
               ", kHasFlags = ", word_for(configuration_.has_flags),
               ", kIsPacked = ", word_for(configuration_.is_packed), ";\n");
  }

  std::string opening(const std::string& name) const {
    std::string text = str("KERNEL(", name, ", kThreads, Arguments<", arrays_.size(), ">) {\n");
    for (size_t index = 0; index < arrays_.size(); ++index)
      text += str("  const Array& ", name_of(arrays_[index]), " = arguments.arrays[", index, "][direction()];\n");
    for (size_t index = 0; index < out_.constants().size(); ++index)
      text += str("  const float constant_", index, " = arguments.constants[", index, "][direction()];\n");
    return text;
  }

  static std::string buffer_type(const Allocation::Room& room) {
    return str("Buffer</*at=*/", room.at, ", /*bytes=*/", room.bytes, ", /*room=*/", room.room, ", /*copies=*/",
               room.copies, ">");
  }

  void declare_buffer(const std::string& name, const std::string& type, const Allocation::Room& room) {
    types_ += str("using ", name, " = ", type, ";\n");
    if (room.room > room.bytes) padded_.push_back(name);
  }

  void declare_product(int index) {
    const Schedule::Matrices& product = schedule_.products[index];
    const Allocation::Fragments& own = allocation_.products[index];
    const std::string local =
        own.local.bytes == 0 ? "void" : str(configuration_.backward ? "Staged" : "Partials", index);
    if (own.local.bytes > 0) declare_buffer(local, buffer_type(own.local), own.local);
    types_ += str("using Share", index, " = Fragments</*bands=*/", own.bands, ", /*slices=*/", own.slices,
                  ", /*held=*/", own.held, ", /*at=*/", own.at, ">;\nusing Matrix", index, " = ",
                  configuration_.backward ? "TransposedProduct<" : "Product<", out_.layout_of(product.narrow), ", ",
                  out_.layout_of(product.wide), ", /*parts=*/", product.parts, ", /*blocks=*/",
                  product.blocks / schedule_.heads, ", ");
    types_ += configuration_.backward
                  ? str("/*cuts=*/", own.cuts, ", Share", index, ", ", local, ", Message", product.transfer, ">;\n")
                  : str("Share", index, ", Message", product.transfer, ", ", local, ">;\n");
  }

  // Of a reduction or a gather.
  void declare_join(int index) {
    const Node& node = graph_[index];
    const auto transfer = std::ranges::find(schedule_.transfers, index, &Schedule::Transfer::node);
    const std::string message =
        transfer == schedule_.transfers.end() ? "void" : str("Message", transfer - schedule_.transfers.begin());
    const std::string widths = str(layout_of(node.operands[0]), ", ", layout_of(index));
    const int number = join_numbers_[index] = joins_++;
    if (const auto* reduction = node.as<Reduction>()) {
      types_ += str("using Reduction", number, " = Reduction<", reduction->kind, ", ", widths, ", /*size=*/",
                    reduction->size, ", /*chunk=*/", schedule_.chunk_of(graph_, index), ", ", message, ">;\n");
      return;
    }
    constexpr size_t kPerLine = 20;
    const std::vector<int>& table = node.as<Gather>()->table;
    types_ += str("using Gather", number, " = Gather<", widths, ", /*terms=*/", table.size() / node.units, ", ",
                  message, ">;\nTABLE int kSources", number, "[]{");
    for (size_t entry = 0; entry < table.size(); ++entry)
      types_.append(entry % kPerLine == 0 ? "\n    " : " ").append(std::to_string(table[entry])).append(",");
    types_ += "};\n";
  }

  void declare_types() {
    std::set<int64_t> widths;
    for (int node = 0; node < graph_.size(); ++node) {
      if (graph_[node].units > 0 && widths.insert(graph_[node].units).second)
        types_ += str("using ", layout_of(node), " = Width<", graph_[node].units / schedule_.heads, ">;\n");
    }
    for (int round = 0; round < schedule_.rounds && is_cluster(); ++round) {
      types_ += str("using Round", round, " = Arrival<", round, ", /*bytes=*/", allocation_.round_bytes[round],
                    ", /*copies=*/", allocation_.messages.front().room.copies, ">;\n");
    }
    for (size_t index = 0; index < schedule_.transfers.size(); ++index) {
      const auto [node, round] = schedule_.transfers[index];
      const auto& [room, exchange_at] = allocation_.messages[index];
      declare_buffer(
          str("Message", index),
          str("Message<", buffer_type(room), ", ", is_cluster() ? str("Round", round) : "void", ", ", exchange_at,
              ", /*scattered=*/", word_for(graph_[node].as<TransposedProduct>() != nullptr), ">"),
          room);
    }
    for (int product = 0; product < std::ssize(schedule_.products); ++product) declare_product(product);
    for (int node = 0; node < graph_.size(); ++node) {
      if (graph_[node].joins_units() && !graph_[node].is_product()) declare_join(node);
    }
    if (allocation_.ring_words > 0) {
      types_ += str("using Ahead = Ring</*at=*/", allocation_.ring_at, ", /*words=*/", allocation_.ring_words,
                    ", /*stages=*/", tiling_.stages, ">;\n");
    }
  }

  // ---- Before and after all passes

  void load_matrices(int index) {
    std::vector<std::string> parts;
    for (const int node : schedule_.products[index].nodes) {
      const auto* forward = graph_[node].as<Product>();
      for (const step::Matrix& matrix :
           forward != nullptr ? std::vector{forward->matrix} : graph_[node].as<TransposedProduct>()->matrices) {
        for (int part = 0; part < matrix.parts; ++part) {
          parts.push_back(str("rows_of(", array_for({Buffer::kWeight, matrix.weight}), ", ",
                              (matrix.first_row + part * matrix.units) * matrix.depth, ")"));
        }
      }
    }
    line("const Matrix", index, " matrix", index, "({", c10::Join(", ", parts), "});");
  }

  // Declares the array that a line is about to fill.
  const std::string& declare(int node, const std::string& name) {
    out_.name(node, name);
    line(layout_of(node), "::Values ", name, ";");
    return out_.array_of(node);
  }
  const std::string& declare(int node) { return declare(node, out_.fresh_name(graph_[node].name)); }

  void write_start() {
    out_.comment("The weights stay on the chip.");
    for (int product = 0; product < std::ssize(schedule_.products); ++product) load_matrices(product);
    for (int node = 0; node < graph_.size(); ++node) {
      if (!graph_[node].loads(Buffer::kWeight)) continue;
      const Place& place = graph_[node].as<Load>()->place;
      const std::string& name = declare(node);
      line("load_vector<", layout_of(node), ">(", array_for(place.buffer), ", ", place.offset, ", ", name, ");");
    }
    out_.comment("What lasts as long as the kernel.");
    for (size_t sum = 0; sum < graph_.sums.size(); ++sum)
      line("TokenSum<", layout_of(graph_.sums[sum].node), "> d_vector", sum, ";");
    if (schedule_.rounds + joins_ > 0) line("Team team(arguments);");
    for (const std::string& buffer : padded_) line(buffer, "::clear_padding();");
    for (int round = 0; round < schedule_.rounds && is_cluster(); ++round) line("Round", round, "::prepare();");
    if (is_cluster()) line("sync_cluster();");
  }

  void write_end() {
    if (!graph_.sums.empty()) out_.comment("This team's share of the vectors' gradients.");
    for (size_t sum = 0; sum < graph_.sums.size(); ++sum)
      line("d_vector", sum, ".store(", array_for({Buffer::kSums}), ", ", graph_.sums[sum].place.offset, ");");
    if (is_cluster()) {
      out_.comment("No member ends while its stores are under way.");
      line("sync_cluster();");
    }
    line("}");
  }

  // ---- A pass

  std::string open_cursor(const Place& place, int node) {
    const auto [entry, is_new] = cursors_.try_emplace({place.buffer, graph_[node].units, place.repeat});
    if (!is_new) return entry->second;
    const Buffer buffer = place.buffer;
    const bool is_optional =
        buffer.kind == Buffer::kOutput || (buffer.kind == Buffer::kInput && buffer.index >= std::ssize(step_.inputs));
    const char* access = buffer.kind == Buffer::kRecords ? "kRecords" : is_optional ? "kOptional" : "kDense";
    entry->second = out_.fresh_name("at_" + name_of(buffer));
    line("Sequence<", kTypeNames[static_cast<int>(type_of_(buffer))], ", ", layout_of(node), ", Access::", access,
         place.repeat > 1 ? str(", /*repeat=*/", place.repeat) : "", "> ", entry->second, "(arguments, ",
         array_for(buffer), ", pass);");
    return entry->second;
  }

  void write_prefetch(std::set<std::string>& moving) {
    std::vector<std::string> requests;
    std::set<std::string> ahead;
    int64_t word = 0;
    for (int node = 0; node < graph_.size(); ++node) {
      if (!graph_[node].loads_tokens()) continue;
      const Place& place = graph_[node].as<Load>()->place;
      const std::string cursor = open_cursor(place, node);
      (allocation_.ring_words > 0 ? ahead : moving).insert(cursor);
      ring_words_[node] = std::exchange(word, word + Layout(graph_[node].units, schedule_, tiling_).elements);
      requests.push_back(str("Ahead::request(step, ", ring_words_[node], ", ", cursor, ", ", place.offset, ");"));
    }
    if (allocation_.ring_words == 0) return;
    line("const auto prefetch = [&](int step) {");
    line("if (step < pass.steps) {");
    for (const std::string& request : requests) line(request);
    line("}");
    for (const std::string& cursor : ahead) line(cursor, ".advance();");
    line("commit_copies();");
    line("};");
    line("ROLLED for (int step = 0; step < Ahead::kAhead; ++step) prefetch(step);");
  }

  void write_pass() {
    for (int node = 0; node < graph_.size(); ++node) {
      const bool is_state = graph_[node].loads(Buffer::kFirstState);
      if (!is_state && !graph_[node].loads(Buffer::kContext)) continue;
      const std::string& name = is_state ? declare(node, graph_[node].name) : declare(node);
      line(is_state ? "load_state<" : "load_rows<", layout_of(node), is_state ? ">(arguments, " : ">(",
           array_for(graph_[node].as<Load>()->place.buffer), ", pass, ", name, ");");
    }
    std::set<std::string> moving;
    for (const Store& store : graph_.stores) moving.insert(open_cursor(store.place, store.node));
    write_prefetch(moving);
    if (schedule_.sends_ahead) write_sends(0, "team", [](int state) { return state; });

    line("");
    line("ROLLED for (int step = 0; step < pass.steps; ++step) {");
    write_step();
    out_.comment("On to the next step.");
    for (const auto [previous, next] : graph_.states)
      line(layout_of(next), "::assign(", out_.array_of(previous), ", ", out_.array_of(next), ");");
    for (const std::string& cursor : moving) line(cursor, ".advance();");
    if (schedule_.rounds > 0) line("++team.turn;");
    line("}");
    for (int index = 0; index < std::ssize(graph_.states); ++index) {
      const int state = graph_.states[index].previous;
      line("store_state<", layout_of(state), ">(", array_for({Buffer::kLastState, index}), ", pass, ",
           out_.array_of(state), ");");
    }
  }

  // ---- A step

  void write_step() {
    line("const Flags flags(arguments, pass, step);");
    if (allocation_.ring_words > 0) line("Ahead::wait();");
    for (int round = 0; round < schedule_.rounds; ++round) {
      if (round > 0 || !schedule_.sends_ahead) {
        out_.comment(str("Round ", round, ": what the members need of each other."));
        std::vector<int> operands;
        for (const auto [node, its_round] : schedule_.transfers) {
          if (its_round == round) std::ranges::copy(graph_[node].operands, std::back_inserter(operands));
        }
        compute(operands);
        guard_sends(round);
        write_sends(round, "team", [](int operand) { return operand; });
      }
      out_.comment(str("While round ", round, " travels."));
      write_unhurried(round);
      out_.comment(str("Round ", round, " arrives."));
      write_wait(round);
      write_receipts(round);
    }
    out_.comment(graph_.states.empty() ? "The results." : "The next states.");
    std::vector<int> next;
    next.reserve(graph_.states.size());
    for (const Graph::State& state : graph_.states) next.push_back(state.next);
    compute(next);
    if (schedule_.sends_ahead) {
      line("if (step + 1 < pass.steps) {");
      guard_sends(0);
      write_sends(0, "team.in_next_turn()",
                  [this](int state) { return std::ranges::find(graph_.states, state, &Graph::State::previous)->next; });
      line("}");
    }
    out_.comment("The results.");
    write_unhurried(schedule_.rounds);
  }

  void write_load(int node) {
    const Place& place = graph_[node].as<Load>()->place;
    const std::string &cursor = cursors_.at({place.buffer, graph_[node].units, place.repeat}), &name = declare(node);
    if (allocation_.ring_words == 0) return line(cursor, ".read(", place.offset, ", ", name, ");");
    line("Ahead::take(step, ", ring_words_.at(node), ", ", cursor, ", ", place.offset, ", ", name, ");");
  }

  // These and all that they need, which waits for no further round. Loads come first, so that one loop does the rest.
  void compute(const std::vector<int>& wanted) {
    std::vector<bool> is_needed(graph_.size());
    for (const int node : wanted) is_needed[node] = true;
    for (int node = graph_.size() - 1; node >= 0; --node) {
      is_needed[node] = is_needed[node] && !out_.has(node) && graph_[node].units > 0;
      for (const int operand : graph_[node].operands) is_needed[operand] = is_needed[operand] || is_needed[node];
    }
    for (int node = 0; node < graph_.size(); ++node) {
      if (is_needed[node] && graph_[node].loads_tokens()) write_load(node);
    }
    for (int node = 0; node < graph_.size(); ++node) {
      if (!is_needed[node] || out_.has(node)) continue;
      if (graph_[node].as<Expression>() != nullptr) {
        out_.compute(node);
      } else {  // a reduction within a warp
        start_join(node, "team");
        finish_join(node);
      }
    }
  }

  // Stores, and all else that can be known by now and is due by the end of the next round.
  void write_unhurried(int round) {
    if (round == 0 && allocation_.ring_words > 0) line("prefetch(step + Ahead::kAhead);");
    std::vector<int> nodes;
    for (int node = 0; node < graph_.size(); ++node) {
      if (schedule_.ready[node] <= round && schedule_.due[node] <= round + 1) nodes.push_back(node);
    }
    compute(nodes);
    for (const auto& [place, node] : graph_.stores) {
      if (schedule_.ready[node] != round) continue;
      line(cursors_.at({place.buffer, graph_[node].units, place.repeat}), ".write(", place.offset, ", ",
           out_.array_of(node), ", pass, flags);");
    }
    for (size_t sum = 0; sum < graph_.sums.size(); ++sum) {
      const int node = graph_.sums[sum].node;
      if (schedule_.ready[node] == round) line("d_vector", sum, ".add(", out_.array_of(node), ", pass, flags);");
    }
  }

  void start_join(int node, const char* team) {
    const int number = join_numbers_.at(node);
    const std::vector<int>& operands = graph_[node].operands;
    if (graph_[node].as<Gather>() != nullptr)
      return line("Gather", number, "::start(", team, ", ", out_.array_of(operands[0]), ");");
    line("Reduction", number, " reduction", number, ";");
    line("reduction", number, ".start(", team, ", ", out_.array_of(operands[0]), ", ", out_.array_of(operands[1]),
         ");");
  }

  // Part i of the node is `array[first + i]`.
  void name_parts(int whole, const std::string& array, int first) {
    out_.name(whole, array);
    for (int node = whole + 1; node < graph_.size(); ++node) {
      const auto* part = graph_[node].as<Part>();
      if (part != nullptr && graph_[node].operands[0] == whole)
        out_.name(node, str(array, "[", first + part->index, "]"));
    }
  }

  void finish_join(int node) {
    const int number = join_numbers_.at(node);
    if (graph_[node].as<Gather>() != nullptr) {
      const std::string& name = declare(node);
      return line("Gather", number, "::finish(team, kSources", number, ", ", name, ");");
    }
    const std::string name = out_.fresh_name(graph_[node].name);
    line(layout_of(node), "::Values ", name, "[2];");
    line("reduction", number, ".finish(team, ", name, ");");
    name_parts(node, name, 0);
  }

  // In a cluster each warp must have read the round before, by the time that any member has all of this one. That is
  // so if each sends something to everybody, or if a block barrier lies between. See device/messages.h.
  void guard_sends(int round) {
    const int before = (round + schedule_.rounds - 1) % schedule_.rounds;
    const auto has_barrier = [&](const Schedule::Matrices& each) {
      return configuration_.backward ? round_of(each) == round : tiling_.split > 1 && round_of(each) == before;
    };
    const auto all_warps_send = [&](const Schedule::Transfer& each) {
      const Layout layout(graph_[graph_[each.node].operands[0]].units, schedule_, tiling_);
      return each.round == round && tiling_.tiles >= tiling_.split && layout.group_warps == tiling_.group_warps;
    };
    if (is_cluster() && std::ranges::none_of(schedule_.products, has_barrier) &&
        std::ranges::none_of(schedule_.transfers, all_warps_send))
      line("sync_block();");
  }

  template <class Sent>
  void write_sends(int round, const char* team, const Sent& sent_for) {
    for (size_t index = 0; index < schedule_.transfers.size(); ++index) {
      const auto [node, its_round] = schedule_.transfers[index];
      if (its_round != round || graph_[node].as<TransposedProduct>() != nullptr) continue;
      if (!graph_[node].is_product()) {
        start_join(node, team);
        continue;
      }
      const int operand = sent_for(graph_[node].operands[0]);
      line("send_operand<", layout_of(operand), ", Message", index, ">(", team, ", ", out_.array_of(operand), ");");
    }
    if (!configuration_.backward) return;
    bool has_staged = false;
    for_each_product_in(round, [&](int index, const Schedule::Matrices& product) {
      const std::vector<int>& parts = graph_[product.nodes.front()].operands;
      for (size_t part = 0; part < parts.size(); ++part)
        line("Matrix", index, "::stage(team, ", part, ", ", out_.array_of(parts[part]), ");");
      has_staged = true;
    });
    if (has_staged) line("sync_block();");
    for_each_product_in(round, [&](int index, const auto& /*product*/) { line("matrix", index, ".multiply(team);"); });
  }

  void write_wait(int round) {
    if (is_cluster()) return line("Round", round, "::wait(team);");
    for (size_t index = 0; index < schedule_.transfers.size() && tiling_.transport == Transport::kGrid; ++index) {
      if (schedule_.transfers[index].round == round) line("Message", index, "::fetch(team);");
    }
    line("sync_block();");
  }

  // Every message is read at once, and before any block barrier. The safety of its buffer rests on that.
  void write_receipts(int round) {
    for (const auto [node, its_round] : schedule_.transfers) {
      if (its_round == round && !graph_[node].is_product()) finish_join(node);
    }
    std::vector<std::string> collections;
    for_each_product_in(round, [&](int index, const Schedule::Matrices& product) {
      if (configuration_.backward) {
        const std::string& name = declare(product.nodes.front());
        return line("Matrix", index, "::collect(team, ", name, ");");
      }
      const std::string name = out_.fresh_name("matmul");
      int first = 0;
      for (const int node : product.nodes)
        name_parts(node, name, std::exchange(first, first + graph_[node].as<Product>()->matrix.parts));
      line("Matrix", index, "::Result ", name, ";");
      line("matrix", index, ".multiply(team, ", name, ");");
      if (tiling_.split > 1) collections.push_back(str("matrix", index, ".collect(team, ", name, ");"));
    });
    if (!collections.empty()) line("sync_block();");
    for (const std::string& collection : collections) line(collection);
  }

  const Graph& graph_;
  const step::Step& step_;
  const Configuration& configuration_;
  const std::function<Type(Buffer)>& type_of_;
  const Schedule schedule_;
  const Allocation allocation_;
  const Tiling& tiling_;
  Statements out_;
  std::string types_;
  std::vector<std::string> padded_;  // the buffers that have padding
  std::vector<Buffer> arrays_;
  std::map<Cursor, std::string> cursors_;
  std::map<int, int64_t> ring_words_;  // the first of each load
  std::map<int, int> join_numbers_;
  int joins_ = 0;
};

}  // namespace

Kernel generate_kernel(const Graph& graph, const step::Step& step, const Configuration& configuration,
                       const std::function<Type(Buffer)>& type_of) {
  return Writer(graph, step, configuration, type_of).write();
}

std::string column_sums_source(device::Math math) {
  return source_with("torch_rnn: the gradients of the vectors.", math_constant(math), "#include \"column_sums.h\"\n",
                     "");
}

}  // namespace torch_rnn::cuda::codegen
