use anyhow::anyhow;

use super::*;

fn card(capability: [i32; 2]) -> Gpu {
    Gpu { name: "Card".into(), capability, bytes: 16_000_000_000, uuid: [0; 16] }
}

#[test]
fn only_a_machine_without_gpus_falls_back_to_its_cpu() {
    let (none, two) = (Gpus::Absent("no driver".into()), Gpus::Found(vec![card([9, 0]), card([9, 0])]));
    let refusal = |choice: DeviceChoice, detected| format!("{:#}", choice.among(detected, 0).unwrap_err());
    assert_eq!(DeviceChoice::Auto.among(Ok(&none), 0).unwrap(), Device::Cpu);
    assert_eq!(DeviceChoice::Auto.among(Ok(&two), 1).unwrap(), Device::Cuda(1));
    assert_eq!(DeviceChoice::Cpu.among(Err(anyhow!("too old")), 0).unwrap(), Device::Cpu);
    assert!(refusal(DeviceChoice::Auto, Err(anyhow!("too old"))).ends_with("does without them): too old"));
    assert_eq!(refusal(DeviceChoice::Cuda(None), Ok(&none)), "`device` asks for a GPU, but no driver");
    assert!(refusal(DeviceChoice::Cuda(Some(2)), Ok(&two)).contains("the last GPU is cuda:1"));
}

#[test]
fn a_t4_has_only_single_precision_and_a_v100_nothing() {
    let works = |capability| [Kind::Float, Kind::BFloat16].map(|kind| card(capability).check_support(kind).is_ok());
    assert_eq!(
        [[7, 0], [7, 5], [8, 0], [12, 0]].map(works),
        [[false, false], [true, false], [true, true], [true, true]]
    );
}

#[test]
fn ranks_have_a_gpu_each_or_none_has() {
    let refusal = |uuids: [&[u8]; 3]| check_distinct(&uuids.map(Vec::from)).err().map(|error| error.to_string());
    assert_eq!([refusal([b"a", b"b", b"c"]), refusal([b""; 3])], [None, None]);
    assert!(refusal([b"a", b"b", b"a"]).unwrap().starts_with("ranks 0 and 2 have the same GPU"));
    assert_eq!(refusal([b"a", b"", b"c"]).unwrap(), "rank 1 finds no GPU, though rank 0 has one");
    assert_eq!(refusal([b"", b"", b"c"]).unwrap(), "rank 0 finds no GPU, though rank 2 has one");
}
