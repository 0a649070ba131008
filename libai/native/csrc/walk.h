// The order in which a thread goes through its part of a matrix product, and how another takes over some of the rest.
//
// Cores are seldom equally fast: a rented one shares its units with a stranger's thread, and some processors have two
// kinds. With fixed parts, every product would take as long as on the slowest.
#pragma once

#include <algorithm>

#include "tiles.h"

namespace libai {

inline Index Pieces(Index n, Index most) { return (n + most - 1) / most; }

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
  Range From(Index first, Index most) const { return {first, std::min(end, first + most)}; }
};

constexpr Index kStripRows = 16 * kTileRows;

// For each block of columns, for each block of terms, for each strip of rows. It begins before its first strip.
class Walk {
 public:
  Walk(Range rows, Range columns, Range terms, Index width, Index depth)
      : strip{rows.begin, rows.begin}, terms(terms.From(terms.begin, depth)), columns(columns.From(columns.begin, width)),
        rows_(rows), last_term_(terms.end), last_column_(columns.end), width_(width), depth_(depth) {}

  Range strip, terms, columns;  // the step that is under way

  Index RowsLeftInBlock() const { return rows_.end - strip.end; }

  // These two return false at the end.
  bool NextStrip() {
    if (RowsLeftInBlock() <= 0) return NextBlock();
    strip = rows_.From(strip.end, kStripRows);
    return true;
  }
  bool NextBlock() {
    if (terms.end < last_term_) {
      terms = Range{0, last_term_}.From(terms.end, depth_);
    } else if (columns.end < last_column_) {
      terms = Range{0, last_term_}.From(0, depth_);
      columns = Range{0, last_column_}.From(columns.end, width_);
    } else {
      return false;
    }
    strip = rows_.From(rows_.begin, kStripRows);
    return true;
  }

  // Moves up to half of what is left into `other`, if that repays packing the blocks once more. All earlier terms of
  // what it moves have been added, so `other` can start at once, and each element still adds its terms in order.
  bool GiveTo(Walk& other) {
    if (columns.end < last_column_) {
      const Index cut = columns.end + Pieces(last_column_ - columns.end, width_) / 2 * width_;
      other = Walk(rows_, {cut, last_column_}, {0, last_term_}, width_, depth_);
      last_column_ = cut;
      return true;
    }
    // Either rows that wait for this block of terms, or rows that have had it.
    const Index later = last_term_ - terms.end, from_here = later + terms.size();
    const Index half = (rows_.size() * later + RowsLeftInBlock() * terms.size()) / 2;
    const Index waiting = RowsToGive(std::min(RowsLeftInBlock(), half / from_here));
    const Index done = later ? RowsToGive(std::min(strip.begin - rows_.begin, half / later)) : 0;
    if (done * later > waiting * from_here) {
      other = Walk(rows_.From(rows_.begin, done), columns, {terms.end, last_term_}, width_, depth_);
      rows_.begin += done;
    } else if (waiting) {
      other = Walk({rows_.end - waiting, rows_.end}, columns, {terms.begin, last_term_}, width_, depth_);
      rows_.end -= waiting;
    }
    return done || waiting;
  }

 private:
  static Index RowsToGive(Index most) { return most < kStripRows / 2 ? 0 : most / kTileRows * kTileRows; }

  Range rows_;
  Index last_term_, last_column_, width_, depth_;
};

}  // namespace libai
