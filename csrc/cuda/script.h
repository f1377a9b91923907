// A program as the stepwise backend runs it: products, and rounds of instructions between them. It has no addresses, so
// one script serves every call, length, batch and dtype.
#pragma once

#include <array>
#include <memory>

#include "cuda/kernels/page.h"
#include "cuda/target.h"
#include "step/program.h"

namespace torch_rnn::cuda {

struct Script {
  // The memory of a value. Homes other than `kLocal` and `kNextState` are the caller's.
  struct Buffer {
    step::Home home;
    int index, parts;
    int64_t units;
    bool is_factor = false;   // products read it, so it is in the storage dtype and zero in skipped rows
    bool has_tokens = false;  // it is used outside the steps, so one row for each row of the batch would not do
    int bias_weight = -1;     // the bias of the product that writes it, which readers add
    int64_t bias_offset = 0;

    // Only interpreted scripts have these.
    bool is_by_lane = false;  // it holds a thread's own values, and has a row for each lane and row
    bool is_idle = false;     // its values never leave their slots
    int whole = -1;           // the buffer of which it is the columns from `column` on
    int64_t column = 0;
  };

  struct Place {
    int buffer = -1;
    int part = 0;

    explicit operator bool() const { return buffer >= 0; }
    auto operator<=>(const Place&) const = default;
    Place after(int parts) const { return *this ? Place{buffer, part + parts} : Place{}; }
  };

  struct Multiplication {
    Target target;
    Place narrow, wide;
    step::Matrix matrix;
    bool adds;
  };

  // The round lacks all that depends on the call. Its arrays are those of these buffers.
  struct Launch {
    Round round;
    std::vector<int> buffers;
  };

  // A step that came as text has these three in place of launches. They are an `Access`, a `Page` and an
  // `Interpretation` without addresses.
  struct Use {
    Place place;
    Access::Mode mode;
    uint8_t slot;
  };

  struct Page {
    std::vector<Section> sections;
    std::vector<Use> uses;
    std::vector<Operation> operations;
    std::vector<Strip> strips;
    int slots = 0;
    int64_t widest = 0;
    bool joins_units = false;
  };

  struct Reading {
    std::array<int, 2> pages;  // the second is of the next step, or -1
  };

  using Tasks = std::vector<std::variant<Launch, Reading, Multiplication>>;

  // A step *opens* up to its first product and *closes* after its last. The order of work is
  //   before, opening, middle, turning, middle, turning, ..., middle, closing, after
  // where turning closes one step and opens the next in the same launch.
  Tasks before, opening, middle, turning, closing, after;

  // In place of an opening that would only make factors of states: the state, and the buffer that starts as its copy.
  std::vector<std::pair<int, int>> copies_of_states;

  std::vector<Buffer> buffers;
  std::vector<Page> pages;

  // Matrices that are some of the step's, one below the other. They are numbered on from its weights.
  std::vector<std::vector<int>> stacks;
};

// Why there is no script for this step, or null.
const char* script_obstacle(const step::Step& step);

// Each thread keeps the last few hundred.
std::shared_ptr<const Script> forward_script(const std::shared_ptr<const step::Step>& step, bool saves);
std::shared_ptr<const Script> backward_script(const std::shared_ptr<const step::Step>& step, const step::Wanted& wanted,
                                              bool adds_to_first_output);

}  // namespace torch_rnn::cuda
