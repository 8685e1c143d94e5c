//! Data parallel ranks on threads, joined by Gloo over the loopback, against a single process.

use std::{fs, net::TcpListener, sync::Barrier, thread, time::Duration};

use rubrium_actors::{Kl, Peers};

use super::{training::*, *};
use crate::torch::{distributed::LaunchEnv, train::MicroBatch};

const PATIENT: Duration = Duration::from_secs(120);
const FILES: [&str; 3] =
    ["model/model.safetensors", "optimiser/exp_avg.safetensors", "optimiser/exp_avg_sq.safetensors"];
/// It clips. With the usual epsilon, a gradient that is all rounding error would move a weight as far as any other.
const SETTINGS: Optimiser = Optimiser { epsilon: 1e-4, weight_decay: 0.1, max_grad_norm: 0.05, ..OPTIMISER };

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn launch(rank: u16, size: u16, port: u16) -> LaunchEnv {
    LaunchEnv {
        rank,
        world_size: size,
        local_rank: rank,
        local_world_size: 1,
        host: "127.0.0.1".into(),
        port,
        serves_store: rank == 0,
        names_interface: false,
    }
}

fn on_threads<T: Send>(count: u16, work: impl Fn(u16) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|n| scope.spawn(move || work(n))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on_ranks<T: Send>(size: u16, deadline: Duration, work: impl Fn(Arc<ProcessGroup>) -> T + Sync) -> Vec<T> {
    let port = free_port();
    on_threads(size, |rank| work(Arc::new(ProcessGroup::join(&launch(rank, size, port), deadline).unwrap())))
}

/// Of three ranks, the first has no group, and the others have unequal ones.
fn share(groups: &[Group], rank: usize) -> Vec<Group> {
    groups.iter().skip(rank.wrapping_sub(1)).take(1).cloned().collect()
}

fn with_kl(groups: Vec<Group>, optimiser: Optimiser) -> Update {
    let reference = |(ids, _): &(Arc<Tokens>, f64)| ids.output.iter().map(|&id| -4.0 - id as f32 / 200.0).collect();
    let kl = Kl { weight: 0.04, bias_correction: true, reference: groups.iter().flatten().map(reference).collect() };
    Update { kl: Some(kl), ..Update::new(groups, optimiser) }
}

/// How far an update moves the weights, and the types of the collectives that it makes.
fn learn_among(ranks: &Arc<ProcessGroup>, options: &Json, groups: &[Group]) -> (Tensor, Vec<Kind>) {
    let subject = Subject::among(ranks.clone(), &fixture("qwen3"), options.clone(), None).unwrap();
    let start = subject.computed_weights();
    ranks.collectives.lock().unwrap().clear();
    subject.wait(subject.policy.learn(with_kl(groups.into(), SETTINGS))).unwrap();
    (subject.computed_weights() - start, ranks.collectives.lock().unwrap().clone())
}

fn assert_alike(found: &Metrics, expected: &Metrics) {
    assert!(found.iter().map(|(name, _)| name).eq(expected.iter().map(|(name, _)| name)), "{found:?} {expected:?}");
    for ((name, found), (_, expected)) in found.iter().zip(expected.iter()) {
        assert!((found - expected).abs() < 1e-4 * (1.0 + expected.abs()), "{name}: {found}, not {expected}");
    }
}

#[test]
fn the_shards_of_three_unequal_ranks_make_one_processes_gradient_for_every_loss() {
    let losses = [Loss::Dapo, Loss::Grpo, Loss::DrGrpo { length: 64 }, Loss::Gspo, Loss::CrossEntropy];
    // One has a head of its own, one's is tied, and one has experts.
    for name in ["qwen3", "llama", "granitemoe"] {
        let alone = Subject::new(name);
        let groups = edited(&alone.rollout(), |ids, _| {
            ids.log_probs.iter_mut().zip([0.4, -0.1, -0.4].iter().cycle()).for_each(|(old, shift)| *old += shift);
        });
        let gradient = |subject: &Subject, groups: Vec<Group>, loss| {
            let (all, metrics) = gradient_of(subject, Update { loss, ..with_kl(groups, OPTIMISER) }, false, 1, 17);
            let lengths: Vec<i64> = subject.with(|engine| {
                engine.trainer.as_ref().unwrap().optimiser.gradients.iter().map(|shard| shard.size()[0]).collect()
            });
            (all.split_with_sizes(lengths, 0), metrics)
        };
        let weights = &alone.weights;
        let found = on_ranks(3, PATIENT, |ranks| {
            let (own, subject) = (share(&groups, ranks.rank), Subject::among(ranks, weights, json!({}), None).unwrap());
            losses.map(|loss| gradient(&subject, own.clone(), loss))
        });
        for (n, loss) in losses.into_iter().enumerate() {
            let (expected, metrics) = gradient(&alone, groups.clone(), loss);
            for (parameter, expected) in expected.iter().enumerate() {
                let shards: Vec<Tensor> = found.iter().map(|rank| rank[n].0[parameter].shallow_clone()).collect();
                assert!(shards.iter().all(|shard| shard.numel() <= expected.numel().div_ceil(3)));
                assert!(relative_error(&flatten(&shards), expected) < 1e-5, "{name}, {loss:?}, parameter {parameter}");
            }
            found.iter().for_each(|rank| assert_alike(&rank[n].1, &metrics));
        }
    }
}

#[test]
fn three_ranks_update_skip_and_save_as_one_process_does() {
    for (dtype, tolerance) in [("float32", 1e-4), ("bfloat16", 0.05)] {
        let (weights, options) = (fixture("qwen3"), json!({ "dtype": dtype, "pass_tokens": 1 }));
        let folder = tempfile::tempdir().unwrap();
        let groups = Subject::new("qwen3").rollout();
        // Only one rank's own gradient is not finite.
        let poisoned = [&groups[..1], &edited(&groups[1..], |ids, _| ids.log_probs.fill(f32::NAN))].concat();
        let train = |subject: &Subject, own: &dyn Fn(&[Group]) -> Vec<Group>, name: &str| {
            let metrics = [&groups[..], &[], &poisoned, &groups].map(|groups| subject.learn(&own(groups), SETTINGS));
            subject.wait(subject.policy.save(&folder.path().join(name))).unwrap();
            (metrics, subject.computed_weights())
        };
        let found = on_ranks(3, PATIENT, |ranks| {
            let rank = ranks.rank;
            train(&Subject::among(ranks, &weights, options.clone(), None).unwrap(), &|all| share(all, rank), "three")
        });
        let alone = Subject::load(&weights, options, None).unwrap();
        let start = alone.master_weights();
        let (expected, _) = train(&alone, &<[Group]>::to_vec, "one");
        let read = |name: &str, file| alone.read_like_masters(folder.path().join(name).join(file).to_str().unwrap());
        for (metrics, computed) in &found {
            assert_alike(&metrics[0], &expected[0]);
            assert!(metrics[0].get("grad_norm").unwrap() > SETTINGS.max_grad_norm);
            assert_eq!((metrics[1].iter().count(), metrics[2].get("skipped_updates")), (0, Some(1.0)));
            assert!(computed.equal(&read("three", FILES[0]).to_kind(computed.kind())));
        }
        for (file, start) in FILES.into_iter().zip([&start, &start.zeros_like(), &start.zeros_like()]) {
            let error = relative_error(&(read("three", file) - start), &(read("one", file) - start));
            assert!(error < tolerance, "{dtype}, {file}: {error}");
        }
    }
}

#[test]
fn three_ranks_train_adapters_as_one_process_does() {
    let (weights, options) = (fixture("qwen3"), json!({ "lora": { "rank": 3 } }));
    let groups = Subject::new("qwen3").rollout();
    let folder = tempfile::tempdir().unwrap();
    let change = |subject: &Subject, own: &[Group]| {
        let start = subject.computed_weights();
        (0..2).for_each(|_| _ = subject.learn(own, SETTINGS));
        subject.computed_weights() - start
    };
    let found = on_ranks(3, PATIENT, |ranks| {
        let own = share(&groups, ranks.rank);
        let subject = Subject::among(ranks, &weights, options.clone(), None).unwrap();
        let change = change(&subject, &own);
        subject.wait(subject.policy.save(folder.path())).unwrap();
        (change, subject.computed_weights())
    });
    let expected = change(&Subject::load(&weights, options.clone(), None).unwrap(), &groups);
    assert!(found.iter().all(|(found, _)| relative_error(found, &expected) < 1e-3));
    assert!(Subject::load("", options, Some(folder.path())).unwrap().master_weights().equal(&found[0].1));
}

#[test]
fn groups_move_to_an_idle_rank_and_an_update_makes_few_collectives() {
    let groups = Subject::new("qwen3").rollout();
    // Each sample is a micro-batch, so there are five rounds if the groups of five and three are on different ranks.
    // In a round, each of two layers and the last norm is sent. The rest is sent once, and the weights gathered once.
    let cases = [(json!({ "pass_tokens": 1 }), 5 * 3 + 2), (json!({ "pass_tokens": 1, "lora": { "rank": 3 } }), 2)];
    for (options, of_weights) in cases {
        let (expected, collectives) = learn_among(&ProcessGroup::current(), &options, &groups);
        assert_eq!(collectives, []);
        let learn =
            |ranks: Arc<ProcessGroup>| learn_among(&ranks, &options, if ranks.rank == 1 { &groups } else { &[] });
        for (found, collectives) in on_ranks(2, PATIENT, learn) {
            assert!(relative_error(&found, &expected) < 1e-3, "{options}");
            assert_eq!(collectives.iter().filter(|&&kind| kind == Kind::Float).count(), of_weights, "{options}");
            assert!(collectives.len() <= of_weights + 11, "{collectives:?}");
        }
    }
}

#[test]
fn a_group_of_one_rank_trains_through_its_backend() {
    let (groups, options) = (Subject::new("qwen3").rollout(), json!({}));
    let (found, collectives) = learn_among(&Arc::new(ProcessGroup::loopback(PATIENT).unwrap()), &options, &groups);
    assert_eq!(collectives.iter().filter(|&&kind| kind == Kind::Float).count(), 3 + 2);
    assert!(relative_error(&found, &learn_among(&ProcessGroup::current(), &options, &groups).0) < 1e-3);
}

#[test]
fn ranks_connect_before_any_weights_are_read() {
    let (weights, folder) = (fixture("qwen3"), tempfile::tempdir().unwrap());
    for file in fs::read_dir(weights).unwrap().map(Result::unwrap) {
        if file.path().extension().is_none_or(|extension| extension != "safetensors") {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
    }
    on_ranks(2, PATIENT, |ranks| {
        let error = Subject::among(ranks.clone(), folder.path().to_str().unwrap(), json!({}), None).err().unwrap();
        assert!(format!("{error:#}").contains(".safetensors"), "{error:#}");
        assert!(!ranks.collectives.lock().unwrap().is_empty());
    });
}

#[test]
fn micro_batches_are_evened_out_with_the_longest_first_and_never_lengthened() {
    let mut limits = Subject::new("qwen3").with(|engine| engine.trainer.as_ref().unwrap().limits);
    (limits.pass_tokens, limits.group_tokens) = (60, 60);
    let spread = |lengths: &[usize], count| {
        let sample = |(&length, id): (&usize, u32)| {
            let (prompt, output) = ([id].into(), vec![id; length]);
            Tokens { prompt, output, log_probs: Vec::new(), ..Tokens::default() }
        };
        let samples: Vec<Tokens> = lengths.iter().zip(0..).map(sample).collect();
        let groups: Vec<_> = samples.iter().enumerate().map(|sample| vec![sample]).collect();
        let batches = MicroBatch::spread(MicroBatch::pack(groups.clone(), limits), groups, limits, count);
        Vec::from_iter(batches.iter().map(|batch| batch.tree.len()))
    };
    assert_eq!(spread(&[30, 25, 10, 5], 2), [35, 35]);
    assert_eq!(spread(&[10, 30, 25, 5], 3), [30, 25, 15]);
    assert_eq!(spread(&[10, 30], 3), [30, 10]);
    // Assigned from the longest down, these would be 70 and 49.
    assert_eq!(spread(&[30, 29, 20, 20, 20], 2), [60, 59]);
}

#[test]
fn each_rank_writes_its_share_of_a_checkpoint_which_passes_through_any_number_of_ranks_unchanged() {
    // The second has a tensor that takes more than one collective.
    for name in ["qwen2", "qwen3-wide"] {
        let (alone, folder) = (Subject::new(name), tempfile::tempdir().unwrap());
        let path = |size: u16| folder.path().join(size.to_string());
        alone.learn(&alone.rollout(), OPTIMISER);
        alone.wait(alone.policy.save(&path(0))).unwrap();
        for (before, size, dtype) in [(0, 2, "float32"), (2, 5, "bfloat16"), (5, 1, "float32")] {
            let written = on_ranks(size, PATIENT, |ranks| {
                let subject = Subject::among(ranks, "", json!({ "dtype": dtype }), Some(&path(before))).unwrap();
                Vec::from_iter(subject.wait(subject.policy.save_hashed(&path(size))).unwrap().into_keys())
            });
            for (own, number) in written.iter().zip(1..).filter(|_| size > 1) {
                let shard = |file: &str| path(size).join(file.replace('.', &format!("-{number:05}-of-{size:05}.")));
                assert_eq!(*own, FILES.map(shard));
            }
            // No tensor is cut, so the embedding's file may be larger than its share.
            let lengths = || written.iter().map(|own| fs::metadata(&own[0]).unwrap().len());
            let embedding = alone.with(|engine| 4 * engine.model.embed_tokens.tensor.numel() as u64);
            let share = embedding.max(lengths().sum::<u64>() / u64::from(size));
            assert!(lengths().all(|length| length < share / 10 * 11), "{name}, {size} ranks");
        }
        for file in FILES.into_iter().chain(["optimiser/steps.txt", "model/config.json"]) {
            assert!(fs::read(path(1).join(file)).unwrap() == fs::read(path(0).join(file)).unwrap(), "{file}");
        }
        let (tokens, sharded) = ([5, 90, 17, 300], path(5).join("model"));
        let expected = reference_logits(sharded.to_str().unwrap(), &tokens);
        assert!(largest_difference(&alone.logits(&tokens), &expected) < 1e-4, "{name}");
    }
}

#[test]
fn a_rank_that_cant_write_says_so_and_leaves_no_other_waiting() {
    let (weights, folder) = (fixture("qwen3"), tempfile::tempdir().unwrap());
    fs::create_dir_all(folder.path().join("model/model-00002-of-00003.safetensors")).unwrap();
    let saved = on_ranks(3, Duration::from_secs(30), |ranks| {
        let subject = Subject::among(ranks, &weights, json!({}), None).unwrap();
        subject.wait(subject.policy.save(folder.path())).map_err(|error| error.to_string())
    });
    assert!(matches!(&saved[..], [Ok(()), Err(error), Ok(())] if error.starts_with("can't write")), "{saved:?}");
}

#[test]
fn bytes_of_any_length_reach_every_rank() {
    let messages = [vec![7; 300_000], Vec::new(), vec![0, 255]];
    on_ranks(3, PATIENT, |ranks| {
        assert!(ranks.all_gather_object(&messages[ranks.rank]).unwrap() == messages);
        assert_eq!(ranks.all_gather_object(&[]).unwrap(), vec![Vec::<u8>::new(); 3]);
    });
}

#[test]
fn a_rank_that_never_comes_or_falls_silent_is_an_error() {
    let error = ProcessGroup::join(&launch(0, 2, free_port()), Duration::from_secs(1)).err().unwrap();
    assert!(format!("{error:#}").contains("only 1 of 2 ranks came"), "{error:#}");
    on_ranks(2, Duration::from_secs(3), |ranks| {
        if ranks.rank == 0 {
            assert!(ranks.all_gather_object(b"anyone?").unwrap_err().to_string().contains("rank 0 lost another rank"));
        }
    });
}

#[test]
fn ranks_meet_again_in_a_store_that_holds_an_earlier_attempt() {
    let (port, between) = (free_port(), Barrier::new(2));
    on_threads(2, |rank| {
        ProcessGroup::join(&launch(rank, 2, port), PATIENT).unwrap();
        between.wait();
        let again = ProcessGroup::join(&LaunchEnv { serves_store: false, ..launch(rank, 2, port) }, PATIENT).unwrap();
        assert_eq!(again.all_gather_object(&[rank as u8]).unwrap(), [[0], [1]]);
    });
}
