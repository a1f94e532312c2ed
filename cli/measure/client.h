/*
 * The worker's side of a measurement.
 *
 * A client is one process's work in one directory, with its own thread, engine, file and
 * memory, so that no drive waits for another's queue or fsync. All clients move in step.
 */
#ifndef CLI_MEASURE_CLIENT_H
#define CLI_MEASURE_CLIENT_H

#include "measure/sample_table.h"

typedef struct client client;

/** What a client does once it has its file, memory and engine. index counts over all processes. */
typedef void client_routine(client *self, size_t index, void *context);

/** In a child process: run all of one process's clients to the end. */
void clients_run(sample_table *table, unsigned process, client_routine *routine, void *context);

/** Fill the memory with data that no client has had before. */
void client_refill(client *self);

/* Every client makes these two calls together. They leave a sample, and validate if asked to. */
void client_write(client *self, unsigned loop);
void client_read(client *self, unsigned loop);

/** Change engines. After false, the client has none. */
bool client_restart_engine(client *self, const ferry_engine_options *options);

#endif
