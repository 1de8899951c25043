# gcc builds a program in a mounted folder, and the host gets it with the builder as its owner.
printf '#include <stdio.h>\nint main(void) { printf("%%d\\n", 6 * 7); }\n' >answer.c
chmod 777 .
run --user user -v "$PWD:/work" -w /work "$DEV" sh -c 'gcc -O2 -o answer answer.c && ./answer'
stat -c '%n %u:%g %a' answer
