//! Register layouts as data, so that a message can name the fields of a value.

use crate::low_bits;

/// Declares a typed register and its `LAYOUT` from one list of fields, lowest bit first.
/// A field whose name starts with `_` is reserved, as in bitfield-struct. `in NAME` marks further bits of the
/// value that starts in the field NAME.
macro_rules! register {
    ($(#[$doc:meta])* $name:ident($raw:ident) { $($(#[$field_doc:meta])* $field:ident: $kind:ident = $bits:tt $(in $whole:ident)?,)* }) => {
        $(#[$doc])*
        #[bitfield_struct::bitfield($raw)]
        #[derive(PartialEq, Eq, Hash)]
        pub struct $name { $($(#[$field_doc])* #[bits($bits)] pub $field: $kind,)* }

        impl $name {
            pub const LAYOUT: $crate::Layout = $crate::Layout(&[$((stringify!($field), $bits, [$(stringify!($whole),)? stringify!($field)][0]),)*]);
        }
    };
}

/// A register's fields, lowest bit first: each one's name, its width, and the name of the value that it holds bits of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout(pub &'static [(&'static str, u8, &'static str)]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub name: &'static str,
    pub lowest_bit: u8,
    pub width: u8,
}

impl Field {
    pub fn mask(self) -> u64 {
        low_bits(self.width.into()) << self.lowest_bit
    }

    pub fn of(self, value: u64) -> u64 {
        (value & self.mask()) >> self.lowest_bit
    }

    /// `register` with this field set to `value`.
    pub fn with(self, register: u64, value: u64) -> u64 {
        register & !self.mask() | value << self.lowest_bit & self.mask()
    }
}

impl Layout {
    /// The fields that are not reserved.
    pub fn fields(self) -> impl Iterator<Item = Field> {
        self.parts().map(|(field, _)| field)
    }

    /// The same, each with the name of the value that it holds bits of.
    pub(crate) fn parts(self) -> impl Iterator<Item = (Field, &'static str)> {
        let placed = self.0.iter().scan(0, |next, &(name, width, whole)| {
            *next += width;
            Some((Field { name, lowest_bit: *next - width, width }, whole))
        });
        placed.filter(|(field, _)| !field.name.starts_with('_'))
    }

    fn parts_of(self, name: &str) -> impl Iterator<Item = Field> {
        self.parts().filter(move |(_, whole)| *whole == name).map(|(field, _)| field)
    }

    /// `value` spread over the parts of `name`, if it fits.
    pub fn place(self, name: &str, value: u64) -> Option<u64> {
        let spread = |(bits, rest), part: Field| (part.with(bits, rest), rest >> part.width);
        let (bits, rest) = self.parts_of(name).fold((0, value), spread);
        (rest == 0).then_some(bits)
    }

    /// The values in `register`, each put together from its parts.
    pub fn values(self, register: u64) -> impl Iterator<Item = (&'static str, u64)> {
        let gather = move |(value, at), part: Field| (value | part.of(register) << at, at + part.width);
        let firsts = self.parts().filter(|(field, whole)| field.name == *whole);
        firsts.map(move |(_, name)| (name, self.parts_of(name).fold((0, 0), gather).0))
    }

    /// The bits that are not reserved.
    pub fn defined_bits(self) -> u64 {
        self.fields().fold(0, |bits, field| bits | field.mask())
    }

    /// The field that holds `bit`, unless it is reserved.
    pub fn field_at(self, bit: u8) -> Option<Field> {
        self.fields().find(|field| field.mask() >> bit & 1 == 1)
    }

    /// The fields in which two values differ. A reserved bit counts as a field of its own.
    pub fn differences(self, left: u64, right: u64) -> Vec<Field> {
        let reserved = |bit| Field { name: "reserved", lowest_bit: bit, width: 1 };
        let differing = crate::set_bits(left ^ right);
        let mut fields: Vec<_> = differing.map(|bit| self.field_at(bit).unwrap_or(reserved(bit))).collect();
        fields.dedup();
        fields
    }
}

#[cfg(test)]
mod tests {
    use crate::registers::EventSelect;

    #[test]
    fn differences_name_each_field_once_and_each_reserved_bit() {
        let fields = EventSelect::LAYOUT.differences(0x43_00c0, 0x41_00c7 | 1 << 60);
        let named: Vec<_> = fields.iter().map(|field| (field.name, field.lowest_bit)).collect();
        assert_eq!(named, [("event", 0), ("os", 17), ("reserved", 60)]);
    }
}
