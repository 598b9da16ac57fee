// Runs a grid on the host. Each CUDA thread is a fibre that runs until it meets a barrier or a
// shuffle. Blocks, and the threads in each, are taken in an order shuffled by the seed.
//
// This file is never instrumented, so a sanitizer sees only the kernel's own accesses. With
// WATCH_RACES it tells ThreadSanitizer which fibre is running and what orders it against others,
// and deals the blocks to two workers that share nothing, so that races between blocks show too.

#include "runtime.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#ifdef WATCH_RACES
#include <sanitizer/tsan_interface.h>
constexpr int WORKERS = 2;
#else
constexpr int WORKERS = 1;
static void __tsan_acquire(void*) {}
static void __tsan_release(void*) {}
static void* __tsan_create_fiber(unsigned) { return nullptr; }
static void* __tsan_get_current_fiber() { return nullptr; }
static void __tsan_switch_to_fiber(void*, unsigned) {}
constexpr unsigned __tsan_switch_to_fiber_no_sync = 1;
#endif

thread_local Index threadIdx, blockIdx;
Index blockDim, gridDim;

namespace {

constexpr int MAX_THREADS = 1024, WARP = 32, STACK_BYTES = 256 * 1024;

struct Context {
    void* registers[5];
    void* sanitizer_fibre;
};

struct Fibre {
    Context context;
    bool started, done, fenced_for_block, fenced_for_grid;
    void* last_atomic;
    const unsigned* waits_on;  // Runs again once this counter has left `waits_from`.
    unsigned waits_from;
};

// A meeting point. Two of everything, since a fast thread can reach the next meeting while a slow
// one has yet to leave the last.
struct Meeting {
    unsigned round, arrived;
    int line, votes[2];
    unsigned long long values[2][WARP];
};

struct Worker {
    Context scheduler;
    Fibre fibres[MAX_THREADS];
    Meeting block, warps[MAX_THREADS / WARP];
    char block_start, block_end;
};

Worker workers[WORKERS];
thread_local Worker* worker;
void (*kernel)(void**);
void** arguments;
std::atomic<const char*> failure;

// swapcontext makes a system call each time, which would be most of the emulator's run time.
[[noreturn, gnu::noipa]] void jump(Context& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa]] void transfer(Context& from, Context& to, ucontext_t* first_entry = nullptr) {
    if (__builtin_setjmp(from.registers)) return;
    __tsan_switch_to_fiber(to.sanitizer_fibre, __tsan_switch_to_fiber_no_sync);
    if (first_entry) setcontext(first_entry);
    jump(to);
}

Fibre& current() { return worker->fibres[threadIdx.x]; }

void fibre_main() {
    for (;;) {
        transfer(current().context, worker->scheduler);
        __tsan_acquire(&worker->block_start);
        kernel(arguments);
        __tsan_release(&worker->block_end);
        current().done = true;
    }
}

void start(Fibre& fibre) {
    ucontext_t entry;
    getcontext(&entry);
    entry.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    entry.uc_stack.ss_size = STACK_BYTES;
    makecontext(&entry, fibre_main, 0);
    fibre.context.sanitizer_fibre = __tsan_create_fiber(0);
    fibre.started = true;
    transfer(worker->scheduler, fibre.context, &entry);
}

void meet(Meeting& meeting, unsigned expected) {
    if (++meeting.arrived == expected) {
        meeting.arrived = 0;
        ++meeting.round;
        return;
    }
    Fibre& fibre = current();
    fibre.waits_on = &meeting.round;
    fibre.waits_from = meeting.round;
    transfer(fibre.context, worker->scheduler);
}

void run_block(const std::vector<unsigned>& threads) {
    worker->block.arrived = 0;
    for (Meeting& warp : worker->warps) warp.arrived = 0;
    for (unsigned thread : threads) {
        threadIdx.x = thread;
        Fibre& fibre = current();
        if (!fibre.started) start(fibre);
        fibre.done = fibre.fenced_for_block = fibre.fenced_for_grid = false;
        fibre.waits_on = nullptr;
        fibre.last_atomic = nullptr;
    }
    __tsan_release(&worker->block_start);
    for (bool progress = true; progress;) {
        progress = false;
        for (unsigned thread : threads) {
            Fibre& fibre = worker->fibres[thread];
            if (fibre.done || (fibre.waits_on && *fibre.waits_on == fibre.waits_from)) continue;
            threadIdx.x = thread;
            transfer(worker->scheduler, fibre.context);
            progress = true;
        }
    }
    __tsan_acquire(&worker->block_end);
    for (unsigned thread : threads) {
        if (worker->fibres[thread].done) continue;
        worker->fibres[thread].started = false;
        failure = "some threads wait at a barrier or shuffle that others never reach";
    }
}

void work(int number, const std::vector<unsigned>& blocks, unsigned seed) {
    worker = &workers[number];
    worker->scheduler.sanitizer_fibre = __tsan_get_current_fiber();
    kernel(nullptr);
    std::mt19937 random(seed + number);
    std::vector<unsigned> threads(blockDim.x);
    std::iota(threads.begin(), threads.end(), 0);
    for (size_t i = number; i < blocks.size() && !failure; i += WORKERS) {
        blockIdx.x = blocks[i];
        std::shuffle(threads.begin(), threads.end(), random);
        run_block(threads);
    }
}

// A fibre holds addresses of thread-local variables, so each worker keeps one host thread for good.
struct Host {
    std::atomic<bool> busy{false};
    const std::vector<unsigned>* blocks;
    unsigned seed;
    bool running = false;
} hosts[WORKERS];

void host_main(int number) {
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040);  // CuPy compiles with denormals flushed to zero.
#endif
    for (Host& host = hosts[number];;) {
        host.busy.wait(false);
        __tsan_acquire(&host.blocks);
        work(number, *host.blocks, host.seed);
        __tsan_release(&host.seed);
        host.busy = false;
        host.busy.notify_all();
    }
}

}  // namespace

int emulator::barrier(int line, bool predicate) {
    Meeting& block = worker->block;
    int& votes = block.votes[block.round & 1];
    if (block.arrived == 0) {
        block.line = line;
        votes = 0;
    }
    if (block.line != line) failure = "threads of one block meet at different barriers";
    votes += predicate;
    __tsan_release(&votes);
    meet(block, blockDim.x);
    __tsan_acquire(&votes);
    return votes;
}

unsigned long long emulator::exchange(unsigned mask, unsigned long long value, int lane) {
    if (mask != ~0u) failure = "the emulator only shuffles whole warps";
    Meeting& warp = worker->warps[threadIdx.x / WARP];
    unsigned long long* values = warp.values[warp.round & 1];
    values[threadIdx.x % WARP] = value;
    meet(warp, WARP);
    return values[lane];
}

// A fence and then an atomic publish; an atomic and then a fence receive. Each scope has its own
// channel, named by a byte of the atomic's word, so a block's fence orders nothing between workers.
static void* channel(void* address, bool whole_grid) {
    return static_cast<char*>(address) + (whole_grid ? 0 : 1 + (worker - workers));
}

void emulator::fence(bool whole_grid) {
    Fibre& fibre = current();
    fibre.fenced_for_block = true;
    fibre.fenced_for_grid |= whole_grid;
    if (!fibre.last_atomic) return;
    __tsan_acquire(channel(fibre.last_atomic, false));
    if (whole_grid) __tsan_acquire(channel(fibre.last_atomic, true));
}

void emulator::before_atomic(void* address) {
    Fibre& fibre = current();
    if (fibre.fenced_for_block) __tsan_release(channel(address, false));
    if (fibre.fenced_for_grid) __tsan_release(channel(address, true));
    fibre.fenced_for_block = fibre.fenced_for_grid = false;
    fibre.last_atomic = address;
}

// Returns null, or what went wrong.
extern "C" const char* run_grid(void (*call)(void**), void** args, unsigned blocks,
                                unsigned threads, unsigned seed) {
    if (threads > MAX_THREADS || threads % WARP) return "a block must be 1 to 32 whole warps";
    kernel = call;
    arguments = args;
    gridDim.x = blocks;
    blockDim.x = threads;
    failure = nullptr;
    std::vector<unsigned> order(blocks);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937(seed));
    for (int number = 0; number < WORKERS; ++number) {
        Host& host = hosts[number];
        if (!host.running) std::thread(host_main, number).detach();
        host.running = true;
        host.blocks = &order;
        host.seed = seed;
        __tsan_release(&host.blocks);
        host.busy = true;
        host.busy.notify_all();
    }
    for (Host& host : hosts) {
        host.busy.wait(true);
        __tsan_acquire(&host.seed);
    }
    return failure;
}
