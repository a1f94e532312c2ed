/* Defines what the linker's --wrap=name calls in place of name. The original is __real_name. */
#ifndef TEST_WRAP_H
#define TEST_WRAP_H

#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

/* Declares an array of the arguments that follow a system call's number. */
#define TAKE_SYSCALL_WORDS(words, number)                                                          \
    long words[6];                                                                                 \
    va_list arguments;                                                                             \
    va_start(arguments, number);                                                                   \
    for (int i = 0; i < 6; i++)                                                                    \
        (words)[i] = va_arg(arguments, long);                                                      \
    va_end(arguments)

#endif
