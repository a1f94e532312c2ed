/* The subcommands. Each takes the arguments after its name and returns the exit status. */
#ifndef CLI_COMMON_COMMANDS_H
#define CLI_COMMON_COMMANDS_H

int bench_main(int argc, char **argv);
int doctor_main(int argc, char **argv);
int tune_main(int argc, char **argv);
int verify_main(int argc, char **argv);
int inspect_main(int argc, char **argv);
int convert_main(int argc, char **argv);

#endif
