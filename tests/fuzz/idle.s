# The smallest PVH kernel: a seed for one target, and the guest of another.
    .section .note.Xen, "a", @note
    .balign 4
    .long 4, 4, 18
    .asciz "Xen"
    .long _start

    .text
    .globl _start
_start:
    hlt
    jmp _start
