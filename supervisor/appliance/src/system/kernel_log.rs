//! Messages from the initrd, before there is a journal or a console's page.

/// Writes a line to the kernel's log, at a priority that every console shows in spite of `quiet`.
pub fn tell_consoles(message: &str) {
    // The kernel refuses a line of more than about 1,000 bytes.
    let line = format!("<3>{:.900}\n", message.replace(|letter: char| !letter.is_ascii() || letter.is_control(), "?"));
    std::fs::write("/dev/kmsg", &line).unwrap_or_else(|_| eprint!("{line}"));
}
