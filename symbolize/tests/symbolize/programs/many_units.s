# 10,000 units and one table of 100,000 abbreviations. Each unit's part of it begins STEP entries
# after the last one's.
.text
.type lone, @function
lone:
    ret
.size lone, 1

.section .debug_abbrev
    .set code, 1 << 14
    .rept 100000
    .uleb128 code
    .byte 0x11, 0, 0, 0
    .set code, code + 1
    .endr
    .byte 0

.section .debug_info
    .set entry, 0
    .rept 10000
    .long 10
    .short 4        # version
    .long 7 * entry # abbreviations
    .byte 8         # address size
    .uleb128 (1 << 14) + entry
    .set entry, entry + STEP
    .endr

.section .note.GNU-stack, "", @progbits
