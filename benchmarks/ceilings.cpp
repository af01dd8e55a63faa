// What this processor can do at best, on all the given threads. ceilings.py compiles this for the machine at hand.
#include <omp.h>

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

namespace {

// The processor's fastest byte multiply-add, with nothing around it.
#if defined(__AVX512VNNI__)
using Vector = __m512i;
constexpr const char* kInstruction = "vpdpbusd, 512 bits";
void multiply(Vector& sum, Vector a, Vector b) { asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
#elif defined(__AVXVNNI__)
using Vector = __m256i;
constexpr const char* kInstruction = "vpdpbusd, 256 bits";
void multiply(Vector& sum, Vector a, Vector b) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}
#elif defined(__AVX2__)
// It does not accumulate, so a real kernel has more to do. Adding that here would give a ceiling that 4-bit kernels
// pass.
using Vector = __m256i;
constexpr const char* kInstruction = "vpmaddubsw, 256 bits";
void multiply(Vector& sum, Vector a, Vector b) { asm volatile("vpmaddubsw %2, %1, %0" : "=x"(sum) : "x"(a), "x"(b)); }
#elif defined(__ARM_FEATURE_DOTPROD)
using Vector = int32x4_t;
constexpr const char* kInstruction = "sdot";
void multiply(Vector& sum, Vector a, Vector b) {
  asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
}
#else
#error "no byte dot product is known for this processor"
#endif

constexpr int kChains = 12;
constexpr int kLine = 64;
constexpr int64_t kPage = 4096;
volatile int64_t sink;

}  // namespace

extern "C" const char* int8_instruction() { return kInstruction; }

// Returns the number of operations done, counting a multiply-add as two.
extern "C" double multiply_bytes(int64_t rounds, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Vector sums[kChains] = {};
    Vector operand;
    std::memset(&operand, 0x35, sizeof(operand));
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) multiply(sum, operand, operand);
    }
  }
  return 2.0 * sizeof(Vector) * kChains * static_cast<double>(rounds) * threads;
}

// Brings in every cache line, with each thread reading `streams` places at once. It prefetches `ahead` bytes, and
// spreads those prefetches over `pages` pages side by side, as the kernels do.
extern "C" void read_lines(const char* data, int64_t bytes, int streams, int ahead, int pages, int threads) {
  const int64_t length = bytes / threads / streams / (pages * kPage) * (pages * kPage);
#pragma omp parallel num_threads(threads)
  {
    const char* first = data + length * streams * omp_get_thread_num();
    int64_t sum = 0;
    for (int64_t window = 0; window < length; window += pages * kPage) {
      for (int64_t offset = 0; offset < kPage; offset += kLine) {
        for (int page = 0; page < pages; ++page) {
          for (int stream = 0; stream < streams; ++stream) {
            const char* start = first + stream * length + window;
            if (ahead > 0) __builtin_prefetch(start + page * kPage + offset + ahead);
            sum += start[offset * pages + page * kLine];
          }
        }
      }
    }
    sink = sum;
  }
}
