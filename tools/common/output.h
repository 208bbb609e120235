/* Formatting output: numbers for people, text that is safe for a terminal, and JSON. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <stdio.h>

/* A short string that is returned by value, for use in place: printf("%s", cli_size(n).text). */
struct cli_string {
    char text[32];
};
struct cli_string cli_size(uint64_t bytes);    /* "512 B", "3.8 MiB" */
struct cli_string cli_grouped(uint64_t count); /* "1,000,000" */
struct cli_string cli_device_name(int device); /* "cpu", "cuda:0"; "cuda" for TENSHM_AUTO */

/* Write untrusted bytes, with control characters and broken UTF-8 escaped as \n or \x1b. */
void cli_put_bytes(FILE *stream, const void *bytes, size_t size);
void cli_put_text(FILE *stream, const char *text);

/* How many columns of a terminal cli_put_text() fills. */
int cli_text_width(const char *text);

/* A JSON string. Bytes that are not UTF-8, which JSON cannot hold, are escaped as above. */
json_t *cli_json_bytes(const void *bytes, size_t size);

/* A JSON number, or null for NaN and the infinities. */
json_t *cli_json_number(double value);

/* Print `value` as one line of ASCII, and release it. NULL, from a failed json_pack(), fails. */
int cli_print_json(json_t *value);
