ENTRY(pvh_entry)

PHDRS {
    image PT_LOAD;
    note PT_NOTE;
}

SECTIONS {
    . = 1M;
    .text : { KEEP(*(.text.entry)) *(.text .text.*) } :image
    .note : { KEEP(*(.note.pvh)) } :image :note
    .rodata : { *(.rodata .rodata.*) } :image
    /* On pages apart from the code, so that a write never looks like self-modification. */
    .data ALIGN(4K) : { *(.data .data.* .got .got.*) } :image
    .bss : { *(.bss .bss.*) } :image
    heap_start = ALIGN(4K);

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table .gcc_except_table.* .comment) }
}
