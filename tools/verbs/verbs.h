/*
 * The entry point of each verb. It returns 0, an exit status, or a negative errno, for which the
 * caller prints tenshm_error(). The larger verbs have folders of their own, beside this one.
 */
#pragma once

int verb_load(int argc, char **argv);
int verb_publish(int argc, char **argv);
int verb_serve(int argc, char **argv);
int verb_eval(int argc, char **argv);
int verb_run(int argc, char **argv);
int verb_ls(int argc, char **argv);
int verb_info(int argc, char **argv);
int verb_path(int argc, char **argv);
int verb_dump(int argc, char **argv);
int verb_save(int argc, char **argv);
int verb_rm(int argc, char **argv);
int verb_gc(int argc, char **argv);
int verb_tail(int argc, char **argv);

int verb_train(int argc, char **argv);
int verb_mem(int argc, char **argv);
int verb_top(int argc, char **argv);
int verb_doctor(int argc, char **argv);
