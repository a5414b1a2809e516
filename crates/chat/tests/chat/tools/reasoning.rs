//! Reasoning: its switches, and prompts that end inside it.

use super::*;

const TURNS: &str = "{% for m in messages %}{{ m.content }}|{% endfor %}{# </think> #}";

fn wishing(reasoning: Reasoning) -> Conversation {
    Conversation { reasoning, ..said(&[(Role::User, "Q")]) }
}

fn effort(name: &str) -> Conversation {
    wishing(Reasoning::from_effort(name).unwrap())
}

#[test]
fn reasoning_that_the_prompt_opens_is_separated() {
    let chat = with_template("byte_level", &format!("{TURNS}{{{{ '<think>\n' }}}}"));
    let opened = layout(&chat, &asking());
    assert!(chat.can_reason() && opened.thinking(None).unwrap().opened);
    for reply in ["Hm,\n\nso.\n</think>\n\n  Yes.\n", "<think>\nHm,\n\nso.</think>\n  Yes.\n"] {
        assert_blocks(&opened, reply, false, &[("reasoning", "Hm,\n\nso."), ("text", "  Yes.\n")]);
    }
    assert_blocks(&opened, "\n</think>\n\nYes.", false, &[("text", "Yes.")]);
    assert_blocks(&opened, "Hm </th", true, &[("reasoning…", "Hm </th")]);
}

#[test]
fn reasoning_without_a_switch_is_turned_off_by_closing_it() {
    let chat = with_template("byte_level", &format!("{TURNS}{{{{ '<think>\n' }}}}"));
    for conversation in [effort("none"), wishing(Reasoning { budget: Some(0), ..Reasoning::default() })] {
        assert_eq!(chat.render(&conversation).unwrap(), "Q|<think>\n\n</think>\n\n");
        assert_blocks(&layout(&chat, &conversation), "Yes.", false, &[("text", "Yes.")]);
        assert!(layout(&chat, &conversation).thinking(None).is_none());
    }
}

#[test]
fn on_and_off_reach_the_variable_that_the_template_reads() {
    for variable in ["enable_thinking", "thinking"] {
        let chat = with_template("byte_level", &format!("{TURNS}{{{{ {variable} }}}}"));
        let mut overridden = effort("none");
        overridden.template_kwargs.insert(variable.into(), true.into());
        let prompts = [wishing(Reasoning::default()), effort("low"), effort("none"), overridden];
        assert_eq!(prompts.map(|it| chat.render(&it).unwrap()), ["Q|", "Q|True", "Q|False", "Q|True"]);
    }
}

#[test]
fn an_effort_becomes_the_nearest_that_the_template_knows() {
    let among = |names| {
        format!(
            "{{% set e = reasoning_effort | default({names}[0]) %}}{{{{ e if e in {names} else raise_exception('') }}}}"
        )
    };
    let on = wishing(Reasoning { enabled: Some(true), ..Reasoning::default() });
    for (template, expected) in [
        (among("['xhigh', 'medium', 'low']"), "low low medium xhigh xhigh xhigh"),
        (among("['none', 'high']"), "none high high high high high"),
        ("{{ reasoning_effort | default('medium') }}".into(), "low low medium high high medium"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}".into(), "high high high high max max"),
    ] {
        let chat = with_template("byte_level", &format!("{TURNS}{template}"));
        let wishes = ["none", "minimal", "medium", "high", "max"].map(effort).into_iter().chain([on.clone()]);
        let levels: Vec<_> = wishes.map(|wish| chat.render(&wish).unwrap().replace("Q|", "")).collect();
        assert_eq!(levels.join(" "), expected, "{template}");
    }
}

#[test]
fn a_final_message_is_continued_where_it_ends() {
    let continuing =
        |text| Conversation { continue_final_message: true, ..said(&[(Role::User, "Q"), (Role::Assistant, text)]) };
    let chat = model("hermes");
    assert!(chat.render(&continuing("One, two, ")).unwrap().ends_with("Q</s><|turn|>assistant: One, two, "));
    assert_blocks(&layout(&chat, &continuing("One,")), " two", false, &[("text", " two")]);
    assert_blocks(
        &layout(&chat, &continuing("<think>So")),
        "on</think>A",
        false,
        &[("reasoning", "on"), ("text", "A")],
    );
}
