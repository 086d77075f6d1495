// Runs the unchanged kernel on the host, one thread per CUDA thread, so that sanitizers can watch it.
// Usage: emulation GRID_X GRID_Y GRID_Z BATCHED, in a folder with the files 0 to 4 (the inputs) and out.

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct Index {
  unsigned x, y, z;
};
thread_local Index threadIdx, blockIdx;
Index first_block;  // of the running cluster, whose blocks run together
pthread_barrier_t block_barriers[TILE_BLOCKS], cluster_barrier;

int own_block() { return blockIdx.x - first_block.x; }

struct Offer {
  unsigned a[4], b[2];
};
struct Warp {
  pthread_barrier_t barrier;
  Offer offers[2][32];  // Used in turn, so an exchange needs only one barrier.
} warps[TILE_BLOCKS * 16];

// Every lane of the warp offers its registers, and sees all the others'.
const Offer* exchange(const Offer& offer) {
  thread_local int turn = 0;
  Warp& warp = warps[own_block() * 16 + threadIdx.x / 32];
  turn ^= 1;
  warp.offers[turn][threadIdx.x % 32] = offer;
  pthread_barrier_wait(&warp.barrier);
  return warp.offers[turn];
}

int min(int a, int b) { return a < b ? a : b; }
float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
float __fdividef(float a, float b) { return a / b; }
float fast_exp2(float x) { return exp2f(x); }
void issue_loads() {}
void __syncthreads() { pthread_barrier_wait(&block_barriers[own_block()]); }
void announce_start() {}
void await_starts() {}  // The memory below is there from the start.
void sync_cluster() { pthread_barrier_wait(&cluster_barrier); }

template <class T>
T& shared(int block = own_block()) {
  static T memory[TILE_BLOCKS];
  return memory[block];
}

float __shfl_xor_sync(unsigned, float x, int flip) {
  return __uint_as_float(exchange({{__float_as_uint(x)}, {}})[threadIdx.x % 32 ^ flip].a[0]);
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <int N>
void load_words(unsigned (&words)[N], const void* from) {
  if ((size_t)from % sizeof words) abort();
  for (int i = 0; i < N; ++i) words[i] = ((const unsigned*)from)[i];
}

template <int N>
void store_words(void* to, const unsigned (&words)[N]) {
  if ((size_t)to % sizeof words) abort();
  for (int i = 0; i < N; ++i) ((unsigned*)to)[i] = words[i];
}

unsigned pack_halves(float low, float high) {
  const auto bits = [](float x) -> unsigned { return __builtin_bit_cast(unsigned short, _Float16(x)); };
  return bits(low) | bits(high) << 16;
}

// A register as the tensor cores read it: two halves, or one float cut to TF32.
double operand(unsigned word, int index) {
  if (!IS_HALF) return __uint_as_float(word & 0xffffe000u);
  const int exponent = word >> (16 * index + 10) & 31, fraction = word >> 16 * index & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                     : ldexp(fraction, -24);
  return word >> (16 * index + 15) & 1 ? -size : size;
}

// PTX's fragment layout, the same in words for m16n8k16 (FP16) and m16n8k8 (TF32). Lane 4g + t holds
// words t and t + 4 of A's rows g and g + 8 and of B's column g, and C's columns 2t and 2t + 1.
void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const Offer* lanes = exchange({{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    double sum = c[i];
    for (int word = 0; word < 8; ++word)
      for (int index = 0; index <= IS_HALF; ++index)
        sum += operand(lanes[row % 8 * 4 + word % 4].a[word / 4 * 2 + row / 8], index) *
               operand(lanes[column * 4 + word % 4].b[word / 4], index);
    c[i] = sum;
  }
}

#include "coattention.cu"

// Each tensor is an allocation of its exact size, so that ASan sees a step past either end.
struct Tensor {
  void* data;
  size_t size;

  Tensor(const char* name) {
    FILE* file = fopen(name, "rb");
    if (!file || fseek(file, 0, SEEK_END)) abort();
    size = ftell(file);
    rewind(file);
    if (posix_memalign(&data, 16, size) || fread(data, 1, size, file) != size) abort();
    fclose(file);
  }
  ~Tensor() { free(data); }
} tensors[] = {"0", "1", "2", "3", "4", "out"};
unsigned batched;

void* run_thread(void* index) {
  threadIdx.x = (size_t)index % THREADS;
  blockIdx = first_block;
  blockIdx.x += (size_t)index / THREADS;
  coattention((Element*)tensors[0].data, (Element*)tensors[1].data, (Element*)tensors[2].data,
              (unsigned*)tensors[3].data, (float*)tensors[4].data, (Element*)tensors[5].data, batched);
  return nullptr;
}

void run_cluster() {
  pthread_t threads[TILE_BLOCKS * THREADS];
  for (size_t i = 0; i < TILE_BLOCKS * THREADS; ++i)
    if (pthread_create(&threads[i], nullptr, run_thread, (void*)i)) abort();
  for (pthread_t thread : threads) pthread_join(thread, nullptr);
}

int main(int, char** arguments) {
  const auto number = [&](int i) -> unsigned { return atoi(arguments[i]); };
  batched = number(4);
  pthread_barrier_init(&cluster_barrier, nullptr, TILE_BLOCKS * THREADS);
  for (pthread_barrier_t& barrier : block_barriers) pthread_barrier_init(&barrier, nullptr, THREADS);
  for (Warp& warp : warps) pthread_barrier_init(&warp.barrier, nullptr, 32);
  for (first_block.z = 0; first_block.z < number(3); ++first_block.z)
    for (first_block.y = 0; first_block.y < number(2); ++first_block.y)
      for (first_block.x = 0; first_block.x < number(1); first_block.x += TILE_BLOCKS) run_cluster();
  FILE* file = fopen("out", "wb");
  return !file || fwrite(tensors[5].data, 1, tensors[5].size, file) != tensors[5].size || fclose(file);
}
