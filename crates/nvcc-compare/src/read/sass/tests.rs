use std::fmt::Write;

use super::*;

/// Writes a listing as nvdisasm would. A line is a label, or an instruction with an optional
/// control code: `LDS R0, [R1] ; stall=2 write=0 read=1 wait=3 yield=1`.
pub fn listing(source: &str) -> String {
    let mut listing = String::from("\t.section\t.text.kernel,\"ax\",@progbits\n");
    let mut address = 0;
    for line in source.lines().map(str::trim).filter(|line| !line.is_empty()) {
        if line.ends_with(':') {
            writeln!(listing, "{line}").unwrap();
            continue;
        }
        let (text, control) = line.split_once(';').unwrap_or((line, ""));
        let field = |name: &str| {
            let value = control.split(' ').find_map(|field| field.strip_prefix(name));
            value.map(|value| value.parse::<u64>().unwrap())
        };
        let code = field("stall=").unwrap_or(1)
            | (1 - field("yield=").unwrap_or(0)) << 4
            | field("write=").unwrap_or(7) << 5
            | field("read=").unwrap_or(7) << 8
            | field("wait=").map_or(0, |scoreboard| 1 << scoreboard) << 11;
        writeln!(listing, "  /*{address:04x}*/  {text} ;  /* 0x0000000000000000 */").unwrap();
        writeln!(listing, "  /* {:#018x} */", code << 41).unwrap();
        address += 16;
    }
    listing
}

pub fn parse(listing: &str) -> anyhow::Result<Code> {
    condense(listing, 86)?.remove("kernel").unwrap_or_default().try_into()
}

pub fn assemble(source: &str) -> Code {
    parse(&listing(source)).unwrap()
}

#[test]
fn control_codes_are_decoded() {
    let control = |stall, yields, write_scoreboard, read_scoreboard, wait_mask| Control {
        stall,
        yields,
        write_scoreboard,
        read_scoreboard,
        wait_mask,
    };
    let decode = |word| Control::from_bits(Control::bits(word));
    // The second words of an FSETP, an LDS and an FFMA, from nvdisasm.
    assert_eq!(decode(0x000f_da00_03fc_e000), control(13, true, None, None, 0));
    assert_eq!(decode(0x0000_6600_0000_0800), control(3, false, Some(1), Some(0), 0));
    assert_eq!(decode(0x1c2f_e200_0000_0065), control(1, false, None, None, 0b10));
}

#[test]
fn results_are_told_from_operands() {
    for (text, written, read) in [
        ("FFMA R0, -|R1|.reuse, c[0x0][0x10], R2", "R0", "R1 R2"),
        ("FSETP.GEU.AND P6, PT, R41, -126, !P1", "P6", "R41 P1"),
        ("IADD3 R4, P0, R2, UR5, RZ", "R4 P0", "R2 UR5"),
        ("SHFL.BFLY PT, R3, R2, 0x10, 0x1f", "R3", "R2"),
        ("STG.E [R2.64+0x100], R7", "", "R2 R7"),
        ("NOP", "", ""),
    ] {
        let code = assemble(text);
        let (results, operands) = code[0].registers();
        assert_eq!(
            (results.join(" "), operands.join(" ")),
            (written.into(), read.into()),
            "{text}"
        );
    }
}

#[test]
fn a_damaged_listing_is_an_error() {
    let error = |listing: &str| format!("{:#}", parse(listing).unwrap_err());
    assert!(error(&listing("BRA `(.L_x_9)")).contains("no code at .L_x_9"));
    assert!(error(&listing("NOP\n???")).contains("no opcode"));
    assert!(error(listing("NOP").trim_end().rsplit_once('\n').unwrap().0).contains("cut short"));
}

#[test]
fn stored_code_is_the_code_that_was_read() {
    let code = assemble(".L_x_0:\n@!P1 LDS R0, [R1] ; stall=2 write=0 wait=3\nBRA `(.L_x_0)");
    let stored: Code = serde_json::from_str(&serde_json::to_string(&code).unwrap()).unwrap();
    assert!(stored.is_same(&code) && stored[1].targets == [0] && stored[0].control.stall == 2);
    assert!(
        !code.is_same(&assemble(
            ".L_x_0:\n@!P1 LDS R0, [R1] ; stall=3 write=0 wait=3\nBRA `(.L_x_0)"
        ))
    );
}
