//! Text that comes from the guest, or from the command line.

/// Makes text from the guest safe to show: it cannot move the cursor or pose as another line.
pub fn sanitize(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Splits a flag's value at single commas. As for QEMU, two commas stand for a literal one.
pub(crate) fn split_options(text: &str) -> Vec<String> {
    // A command-line argument cannot hold a NUL, so it is safe as a placeholder.
    text.replace(",,", "\0")
        .split(',')
        .map(|part| part.replace('\0', ","))
        .collect()
}
