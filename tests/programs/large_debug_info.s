# One more unit for .debug_info, with entries of a byte each.
.ifndef ENTRIES
    ENTRIES = 300000000
.endif

.section .debug_abbrev, "", @progbits
.Labbreviations:
    .byte 1, 0x11, 1, 0, 0 # a compile unit, with children
    .byte 2, 0x34, 0, 0, 0 # a variable
    .byte 0

.section .debug_info, "", @progbits
    .long .Lend - .Lstart
.Lstart:
    .short 4
    .long .Labbreviations
    .byte 8, 1
    .fill ENTRIES, 1, 2
    .byte 0
.Lend:

.section .note.GNU-stack, "", @progbits
