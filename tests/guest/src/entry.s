# From the PVH entry to 64-bit ring 3, where code runs at native speed even on a KVM that emulates
# ring 0. Interrupts stay off, so drivers poll.

.set KERNEL_CODE, 0x08
.set KERNEL_DATA, 0x10
.set USER_CODE, 0x18 | 3
.set USER_DATA, 0x20 | 3
.set TASK, 0x28
.set TASK_STATE_LEN, 104
.set IO_BITMAP_LEN, 0x2000
.set PRESENT_WRITABLE_USER, 0x27
.set LARGE_DIRTY, 0xc0

# XEN_ELFNOTE_PHYS32_ENTRY
.section .note.pvh, "a", @note
.balign 4
    .long 4, 4, 18
    .asciz "Xen"
    .long pvh_entry

.section .text.entry, "ax"
.code32
.global pvh_entry
pvh_entry:
    lgdt gdt_pointer
    mov $0x620, %eax            # PAE, and SSE with its exceptions
    mov %eax, %cr4
    mov $top_table, %eax
    mov %eax, %cr3
    mov $0xc0000080, %ecx       # EFER
    rdmsr
    or $0x100, %eax             # long mode
    wrmsr
    mov $0x80000033, %eax       # paging, protection, a native FPU
    mov %eax, %cr0
    ljmp $KERNEL_CODE, $long_mode

.code64
long_mode:
    mov $KERNEL_DATA, %eax
    mov %eax, %ss
    mov $stack_top, %esp
    # The linker cannot scatter an address over a descriptor's fields.
    mov $task_state, %eax
    mov %ax, gdt + TASK + 2
    shr $16, %eax
    mov %al, gdt + TASK + 4
    mov $TASK, %eax
    ltr %ax
    mov %ebx, %edi              # the start info
    push $USER_DATA
    push $stack_top - 8         # aligned as after a call
    push $0x3002                # flags: I/O privilege 3, interrupts off
    push $USER_CODE
    push ${main}
    iretq

# What compiled code expects of a C library.
.section .text.memory, "ax"
.global memcpy, memmove, memset, memcmp, bcmp
memmove:
    mov %rdi, %rax
    sub %rsi, %rax
    cmp %rdx, %rax
    jae memcpy
    mov %rdi, %rax
    lea -1(%rdi, %rdx), %rdi
    lea -1(%rsi, %rdx), %rsi
    mov %rdx, %rcx
    std
    rep movsb
    cld
    ret
memcpy:
    mov %rdi, %rax
    mov %rdx, %rcx
    rep movsb
    ret
memset:
    mov %rdi, %r8
    mov %esi, %eax
    mov %rdx, %rcx
    rep stosb
    mov %r8, %rax
    ret
memcmp:
bcmp:
    mov %rdx, %rcx
    xor %eax, %eax
    repe cmpsb
    je 1f
    sbb %eax, %eax              # the comparison was second less first
    or $1, %eax
    neg %eax
1:  ret

# The precompiled `alloc` names these; nothing here unwinds.
.global _Unwind_Resume, rust_eh_personality
_Unwind_Resume:
rust_eh_personality:
    ud2

.section .data.tables, "aw"
.balign 4096
# The first {mapped_gib} GiB, mapped to themselves.
top_table:
    .quad gib_table + PRESENT_WRITABLE_USER
    .balign 4096
gib_table:
    .set index, 0
    .rept {mapped_gib}
    .quad page_tables + index * 4096 + PRESENT_WRITABLE_USER
    .set index, index + 1
    .endr
    .balign 4096
page_tables:
    .set index, 0
    .rept {mapped_gib} * 512
    .quad (index << 21) + PRESENT_WRITABLE_USER + LARGE_DIRTY
    .set index, index + 1
    .endr

gdt:
    .quad 0
    .quad 0x00af9b000000ffff, 0x00cf93000000ffff
    .quad 0x00affb000000ffff, 0x00cff3000000ffff
    .quad 0x0000890000000000 + TASK_STATE_LEN + IO_BITMAP_LEN, 0
gdt_pointer:
    .word gdt_pointer - gdt - 1
    .long gdt

# Some hosts ignore the I/O privilege level, so a bitmap opens every port as well.
.balign 16
task_state:
    .skip TASK_STATE_LEN - 2
    .word TASK_STATE_LEN
    .skip IO_BITMAP_LEN
    .byte 0xff

.section .bss.stack, "aw", @nobits
.balign 16
    .skip 512 * 1024
stack_top:

.text
