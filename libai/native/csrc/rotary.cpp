#include "simd.h"
#include "threads.h"

namespace libai {
namespace {

// By series on an eighth of the angle, in a loop that the compiler vectorises. The C library's are ten times slower.
void SinesAndCosines(Index n, float position, const float* __restrict rates, float* __restrict sines,
                     float* __restrict cosines) {
  constexpr double kRounder = 3ll << 51;  // adding it leaves the nearest integer
  for (Index j = 0; j < n; ++j) {
    const double angle = position * rates[j], turns = angle * (0.5 / M_PI) + kRounder - kRounder;
    const double r = (angle - turns * (2 * M_PI)) * 0.125, q = r * r;
    double sine = r * (1 + q * (-1. / 6 + q * (1. / 120 + q * (-1. / 5040 + q * (1. / 362880)))));
    double cosine = 1 + q * (-0.5 + q * (1. / 24 + q * (-1. / 720 + q * (1. / 40320))));
    for (int doubling = 0; doubling < 3; ++doubling) {
      const double twice = 2 * sine * cosine;
      cosine = 1 - 2 * sine * sine;
      sine = twice;
    }
    sines[j] = sine;
    cosines[j] = cosine;
  }
}

}  // namespace

void Rotate(const Rotation& r, const float* x, float* y) {
  const Index half = r.width / 2;
  std::vector<float> rates(half);
  for (Index j = 0; j < half; ++j) rates[j] = r.direction * std::pow(r.base, -double(j) / half);
  ForRows(r.batch * r.length, r.heads * r.width, [&](Index token) {
    float *sin = Scratch(r.width), *cos = sin + half;
    const Index place = token % r.length;
    const Index position = r.optional_positions ? r.optional_positions[r.shared_positions ? place : token] : place;
    SinesAndCosines(half, position, rates.data(), sin, cos);
    for (Index at = token * r.heads * r.width, head = 0; head < r.heads; ++head, at += r.width) {
      Along(0, half, [=](auto i) {
        const Floats a = i.Load(x + at), b = i.Load(x + at + half);
        i.Store(y + at, a * i.Load(cos) - b * i.Load(sin));
        i.Store(y + at + half, b * i.Load(cos) + a * i.Load(sin));
      });
    }
  });
}

}  // namespace libai
