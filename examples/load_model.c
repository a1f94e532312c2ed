/*
 * Load every tensor of a published model, and print each one's name and CRC-32.
 *
 *     cc load_model.c $(pkg-config --cflags --libs tensorferry) -o load_model
 *     ./load_model gpt2/      # a folder, a shard index or a safetensors file
 */
#include <stdio.h>
#include <stdlib.h>
#include <tensorferry.h>

static void check(int rc)
{
    if (rc < 0) {
        fprintf(stderr, "load_model: %s\n", ferry_last_error()->message);
        exit(EXIT_FAILURE);
    }
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: load_model PATH\n");
        return 2;
    }
    ferry_checkpoint *model;
    ferry_checkpoint_info info = {.struct_size = sizeof info};
    ferry_tensor_info tensor = {.struct_size = sizeof tensor};
    check(ferry_checkpoint_open(NULL, argv[1], 0, &model));
    check(ferry_checkpoint_get_info(model, &info));

    ferry_tensor_part *parts = calloc(info.tensors + 1, sizeof *parts);
    if (!parts)
        return EXIT_FAILURE;
    for (size_t i = 0; i < info.tensors; i++) {
        check(ferry_checkpoint_get_tensor(model, i, &tensor));
        parts[i] = (ferry_tensor_part){.tensor = i, .into.size = tensor.size};
        check(ferry_buffer_alloc(tensor.size, &parts[i].into.data));
    }

    /* One request for all of it. The wait fails if a tensor does not match its checksum. */
    ferry_request *request;
    check(ferry_checkpoint_read(model, parts, info.tensors, &request));
    check(ferry_request_wait(request, FERRY_FOREVER));
    ferry_request_free(request);

    for (size_t i = 0; i < info.tensors; i++) {
        check(ferry_checkpoint_get_tensor(model, i, &tensor));
        printf("%08x %s\n", ferry_crc32(0, parts[i].into.data, tensor.size), tensor.name.data);
        ferry_buffer_free(parts[i].into.data, tensor.size);
    }
    free(parts);
    ferry_checkpoint_free(model);
    return EXIT_SUCCESS;
}
