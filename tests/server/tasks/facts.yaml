# A group for lm-evaluation-harness, to run from the repository's root. The rows are model-written.
group: facts
task:
  - &choice
    task: facts_choice
    dataset_path: json
    dataset_kwargs: {data_files: {test: tests/server/tasks/facts.jsonl}}
    test_split: test
    output_type: multiple_choice
    doc_to_text: text
    doc_to_choice: choices
    doc_to_target: "{{choices.index(answer)}}"
    metric_list: [{metric: acc}, {metric: acc_norm}]
  - <<: *choice
    task: facts_likelihood
    output_type: loglikelihood
    doc_to_choice: null
    doc_to_target: " {{answer}}"
    metric_list: [{metric: perplexity}, {metric: acc}]
  - <<: *choice
    task: facts_generation
    output_type: generate_until
    doc_to_choice: null
    doc_to_target: " {{answer}}"
    generation_kwargs: {until: [".", ",", "\n"], max_gen_toks: 12, do_sample: false}
    metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
