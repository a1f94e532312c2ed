/* Each does random work in the current directory, and checks every result against a model. */
#ifndef SIMULATOR_WORKLOADS_H
#define SIMULATOR_WORKLOADS_H

#include "tensorferry.h"

#define PATH "file"

void overlapping_requests(ferry_engine *engine);
void neighbouring_writers(ferry_engine *engine);
void sequential_writer(ferry_engine *engine);
void swap_store(ferry_engine *engine);
void optimizer_steps(ferry_engine *engine);

#endif
