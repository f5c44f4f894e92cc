//! The four standard serial ports, for polled output. They are always ready, where Bochs's run at their baud rate.

const BASES: [u16; 4] = [0x3f8, 0x2f8, 0x3e8, 0x2e8];
const DATA: usize = 0;
const LINE_CONTROL: usize = 3;
const LINE_STATUS: usize = 5;
const DIVISOR_ACCESS: u8 = 0x80;
const TRANSMITTER_EMPTY: u8 = 0x60;

#[derive(Default)]
pub struct Serial {
    registers: [[u8; 8]; BASES.len()],
}

pub enum Written {
    NotMine,
    Control,
    Byte(u8),
}

impl Serial {
    fn port(&mut self, port: u16) -> Option<(&mut [u8; 8], usize)> {
        Some((&mut self.registers[BASES.iter().position(|&base| base == port & !7)?], usize::from(port & 7)))
    }

    pub fn read(&mut self, port: u16) -> Option<u8> {
        self.port(port)
            .map(|(registers, index)| if index == LINE_STATUS { TRANSMITTER_EMPTY } else { registers[index] })
    }

    pub fn write(&mut self, port: u16, value: u8) -> Written {
        match self.port(port) {
            None => Written::NotMine,
            Some((registers, DATA)) if registers[LINE_CONTROL] & DIVISOR_ACCESS == 0 => Written::Byte(value),
            Some((registers, index)) => {
                registers[index] = value;
                Written::Control
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_divisor_is_not_output() {
        let mut serial = Serial::default();
        let writes = [(0x2fb, 0x83), (0x2f8, 1), (0x2fb, 3), (0x2f8, b'k'), (0x80, 2)];
        let sent =
            writes.map(|(port, value)| if let Written::Byte(byte) = serial.write(port, value) { byte } else { 0 });
        assert_eq!(sent, [0, 0, 0, b'k', 0]);
    }
}
