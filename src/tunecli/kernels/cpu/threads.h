// Work runs on torch's own threads: a second pool would fight them for the cores.
#pragma once
#include "vectors.h"

// Of torch's stable C interface. The loader fills it in, so one build serves every version of torch.
extern "C" {
int32_t (*run_on_threads)(Size begin, Size end, Size grain, void (*work)(Size, Size, void*), void* context);
}

// Calls body(task) for each task. A thread takes the next one when it is free, so no result may depend on which did.
template <class Body> void in_parallel(Size tasks, Body body) {
    struct Queue {
        Body& body;
        Size tasks, next;
    } queue{body, tasks, 0};
    auto work = [](Size, Size, void* context) {
        Queue& queue = *static_cast<Queue*>(context);
        for (Size task; (task = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED)) < queue.tasks;) queue.body(task);
    };
    run_on_threads(0, tasks, 1, work, &queue);
}

template <class Body> void for_each_row(Size rows, Size width, Body body) {
    Size together = 1 + 32768 / width;
    // Flattened, or gcc would call a long body of `along` as a function, with a count that is no longer constant.
    in_parallel((rows + together - 1) / together, [=](Size task) __attribute__((flatten)) {
        for (Size row = task * together; row < rows && row < (task + 1) * together; row++) body(row);
    });
}
