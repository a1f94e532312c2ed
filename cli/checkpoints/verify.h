/* tensorferry verify, which the Python package carries out, since it holds the file formats. */
#ifndef CLI_CHECKPOINTS_VERIFY_H
#define CLI_CHECKPOINTS_VERIFY_H

/** Become Python, running the command. It returns only if that can't be done. */
int verify_main(int argc, char **argv);

#endif
