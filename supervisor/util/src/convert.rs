//! Conversions between a type and its stored twin.

/// Converts both ways between a type and its stored twin, which have the same fields. A field that is followed by
/// `: function` goes through that function.
#[macro_export]
macro_rules! convert_fields {
    ($live:ident <=> $stored:ident { $($field:ident $(: $convert:ident)?),* $(,)? }) => {
        $crate::convert_fields!($live => $stored { $($field $(: $convert)?),* });
        $crate::convert_fields!($stored => $live { $($field $(: $convert)?),* });
    };
    ($from:ident => $to:ident { $($field:ident $(: $convert:ident)?),* }) => {
        impl From<$from> for $to {
            fn from($from { $($field),* }: $from) -> Self {
                Self { $($field: $($convert)?($field)),* }
            }
        }
    };
}

/// Converts a field.
pub fn one<T, U: From<T>>(value: T) -> U {
    value.into()
}

/// Converts a field that may be absent.
pub fn optional<T, U: From<T>>(value: Option<T>) -> Option<U> {
    value.map(U::from)
}

/// Converts each element of a field.
pub fn each<T, U: From<T>>(values: Vec<T>) -> Vec<U> {
    values.into_iter().map(U::from).collect()
}
