/* What an idle agent never runs or reads. The kernel maps a program in runs of 64 KiB, so these would be resident if
   they stood among the rest. A pattern that stops matching costs memory, and nothing else. */

SECTIONS {
    .rodata.rare : { *edwards25519*(.rodata*) }
} INSERT AFTER .rodata;

SECTIONS {
    .text.rare : {
        /* The start calls a few of these, so they come first. */
        *(.text.*actions*swap*active* .text.*daemon_unit_exists* .text.*usage*get_required_usage*)
        *(.text._ZN12okdctl_agent4undo* .text._ZN12okdctl_agent3job* .text.*drop_in_place*hyper..proto..Dispatched*)
        *(.text.*RF?T*core..fmt..Debug*)
        /* Commands */
        *(.text._ZN12okdctl_agent7actions* .text._ZN12okdctl_agent5image* .text.*okdctl_agent*host*http*)
        *(.text.*okdctl_proto*profile* .text.*okdctl_proto*ignition* .text.*okdctl_proto..v1*serde*)
        *(.text._ZN10serde_json5value* .text.*similar* .text._ZN11miniz* .text.*flate2* .text.*hyper*proto*h1*)
        /* Errors, help and panics */
        *(.text._ZN17annotate_snippets* .text._ZN12clap_builder6output* .text._ZN12clap_builder5error* .text.*jiff*fmt*)
        *(.text._R*backtrace_rs* .text._R*gimli4read* .text._R*addr2line4* .text._R*addr2line8* .text._R*demangle2v0*)
        *(.text.*core..fmt..Debug* .text._ZN10serde_core2de* .text.*flt2dec* .text.*saphyr*snippet*)
        /* Algorithms that the link to the controller does not choose */
        *edwards25519*(.text*) *mldsa*(.text*) *(.text.mldsa*) *gcmsiv*(.text*) *sha1-*(.text*) *chacha*(.text*)
        *mont5*(.text*) *rsaz*(.text*) *p384*(.text*) *p521*(.text*) *(.text.*RSA* .text.*client..tls12*)
    }
} INSERT AFTER .text;
